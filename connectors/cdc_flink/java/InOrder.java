package cdc;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.TreeMap;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.api.dataview.MapView;
import org.apache.flink.table.catalog.DataTypeFactory;
import org.apache.flink.table.functions.AggregateFunction;
import org.apache.flink.table.functions.ScalarFunction;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.inference.CallContext;
import org.apache.flink.table.types.inference.TypeInference;
import org.apache.flink.types.Row;

/** For aggregates whose result depends on the order of events. Flink's own go by arrival. */
public final class InOrder {
    /** Text of 32 characters that sorts by an event's time, and then by its version. */
    public static final class Key extends ScalarFunction {
        public String eval(Long micros, Long version) {
            return micros == null || version == null ? null : hex(micros) + hex(version);
        }

        private static String hex(long number) {
            String digits = Long.toHexString(number ^ Long.MIN_VALUE);
            return "0".repeat(16 - digits.length()) + digits;
        }
    }

    /** An array of the values, by their keys. One with no key is left out. */
    public static final class Values extends AggregateFunction<List<Object>, Row> {
        @Override
        public TypeInference getTypeInference(DataTypeFactory factory) {
            return TypeInference.newBuilder()
                    .accumulatorTypeStrategy(call -> Optional.of(DataTypes.ROW(
                            DataTypes.FIELD("values", MapView.newMapViewDataType(DataTypes.STRING(), value(call))))))
                    .outputTypeStrategy(call -> Optional.of(DataTypes.ARRAY(value(call)).bridgedTo(List.class)))
                    .build();
        }

        @Override
        public Row createAccumulator() {
            return Row.of(new MapView<String, Object>());
        }

        public void accumulate(Row held, String key, Object value) throws Exception {
            if (key != null) {
                values(held).put(key, value);
            }
        }

        public void retract(Row held, String key, Object value) throws Exception {
            if (key != null) {
                values(held).remove(key);
            }
        }

        public void merge(Row held, Iterable<Row> others) throws Exception {
            for (Row other : others) {
                for (Map.Entry<String, Object> each : values(other).entries()) {
                    values(held).put(each.getKey(), each.getValue());
                }
            }
        }

        @Override
        public List<Object> getValue(Row held) {
            Map<String, Object> sorted = sorted(held);
            return sorted.isEmpty() ? null : new ArrayList<>(sorted.values());
        }

        private static Map<String, Object> sorted(Row held) {
            Map<String, Object> sorted = new TreeMap<>();
            try {
                values(held).entries().forEach(each -> sorted.put(each.getKey(), each.getValue()));
            } catch (Exception error) {
                throw new IllegalStateException(error);
            }
            return sorted;
        }

        private static MapView<String, Object> values(Row held) {
            return held.getFieldAs(0);
        }

        private static DataType value(CallContext call) {
            return call.getArgumentDataTypes().get(1).nullable();
        }
    }
}
