package cdc;

import java.io.IOException;
import java.io.UncheckedIOException;

/** Bounds the JVM's exit, which can hang while jobs run. Until it ends, it holds the locks on the streams' folders. */
public final class Exit {
    private static Process watcher; // kept, or its pipe could be closed

    /** From outside, since Java's threads may have stopped by then. The pipe to `cat` ends only with the JVM. */
    public static void killAfter(int seconds) {
        String script = "timeout " + seconds + " cat || kill -9 " + ProcessHandle.current().pid();
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            try {
                watcher = new ProcessBuilder("sh", "-c", script).start();
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }));
    }
}
