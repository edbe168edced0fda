package cdc;

import java.time.Instant;
import org.apache.flink.table.annotation.DataTypeHint;
import org.apache.flink.table.functions.ScalarFunction;

/** A time attribute that counts microseconds as if they were milliseconds, for a query that only compares times. */
public final class Microseconds extends ScalarFunction {
    public @DataTypeHint("TIMESTAMP_LTZ(3)") Instant eval(Long micros) {
        return micros == null ? null : Instant.ofEpochMilli(micros);
    }
}
