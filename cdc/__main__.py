import sys

from cdc.runtime.signals import exit_on_signals


def main() -> None:
    # Before the slow imports, so that an early Ctrl-C is as clean as a late one. `run` and `tail` end by signal.
    exit_on_signals(0 if sys.argv[1:2] in (["run"], ["tail"]) else None)
    from cdc import cli

    cli.main()


if __name__ == "__main__":
    main()
