package cdc;

import java.util.ArrayList;
import java.util.Comparator;
import java.util.EnumSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Optional;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.api.dataview.MapView;
import org.apache.flink.table.catalog.DataTypeFactory;
import org.apache.flink.table.connector.ChangelogMode;
import org.apache.flink.table.functions.ChangelogFunction;
import org.apache.flink.table.functions.ProcessTableFunction;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.inference.CallContext;
import org.apache.flink.table.types.inference.StateTypeStrategy;
import org.apache.flink.table.types.inference.StaticArgument;
import org.apache.flink.table.types.inference.StaticArgumentTrait;
import org.apache.flink.table.types.inference.TypeInference;
import org.apache.flink.types.Row;
import org.apache.flink.types.RowKind;

/** What stands between a staged topic and a query. Each row of the input has its columns in the field `event`. */
public final class Rows {
    /**
     * Turns a table's changes into the table. It is partitioned by the table's key, and a delete has no `event`.
     *
     * <p>Unlike upsert-kafka, it can leave the last `kept` fields as they were at the insert, such as its commit time.
     */
    public static final class Current extends ProcessTableFunction<Row> implements ChangelogFunction {
        @Override
        public TypeInference getTypeInference(DataTypeFactory factory) {
            LinkedHashMap<String, StateTypeStrategy> state = new LinkedHashMap<>();
            state.put("last", StateTypeStrategy.of(call -> Optional.of(wrapped(call))));
            return TypeInference.newBuilder()
                    .staticArguments(
                            StaticArgument.table(
                                    "input", Row.class, false, EnumSet.of(StaticArgumentTrait.SET_SEMANTIC_TABLE)),
                            StaticArgument.scalar("kept", DataTypes.INT(), false))
                    .stateTypeStrategies(state)
                    .outputTypeStrategy(call -> Optional.of(wrapped(call)))
                    .build();
        }

        @Override
        public ChangelogMode getChangelogMode(ChangelogContext context) {
            return ChangelogMode.all();
        }

        public void eval(Row last, Row change, Integer kept) {
            Row before = last.getFieldAs(0);
            Row after = change.getFieldAs("event");
            if (before == null || after == null) {
                if (before != after) {
                    collect(after == null ? Row.ofKind(RowKind.DELETE, before) : Row.of(after));
                }
            } else {
                boolean inserted = change.getFieldAs("inserted");
                for (int index = after.getArity() - kept; !inserted && index < after.getArity(); index++) {
                    after.setField(index, before.getField(index));
                }
                if (!after.equals(before)) {
                    collect(Row.ofKind(RowKind.UPDATE_BEFORE, before));
                    collect(Row.ofKind(RowKind.UPDATE_AFTER, after));
                }
            }
            last.setField(0, after); // Flink drops a state with only nulls
        }
    }

    /**
     * Passes events on by their full time, and then in commit order.
     *
     * <p>Flink orders by the millisecond, and leaves the events of one millisecond as they come.
     */
    public static final class InOrder extends ProcessTableFunction<Row> {
        private static final Comparator<Row> ORDER = Comparator.<Row, Long>comparing(row -> row.getFieldAs(0))
                .thenComparing(row -> row.<Long>getFieldAs(1));

        @Override
        public TypeInference getTypeInference(DataTypeFactory factory) {
            LinkedHashMap<String, StateTypeStrategy> state = new LinkedHashMap<>();
            state.put("sizes", StateTypeStrategy.of(
                    call -> Optional.of(MapView.newMapViewDataType(DataTypes.BIGINT(), DataTypes.INT()))));
            state.put("waiting", StateTypeStrategy.of(call -> Optional.of(MapView.newMapViewDataType(
                    DataTypes.STRING(),
                    DataTypes.ROW(DataTypes.BIGINT(), DataTypes.BIGINT(), Sessions.field(call, "event"))))));
            return TypeInference.newBuilder()
                    .staticArguments(StaticArgument.table("input", Row.class, false, EnumSet.of(
                            StaticArgumentTrait.SET_SEMANTIC_TABLE,
                            StaticArgumentTrait.OPTIONAL_PARTITION_BY,
                            StaticArgumentTrait.REQUIRE_ON_TIME)))
                    .stateTypeStrategies(state)
                    .outputTypeStrategy(call -> Optional.of(wrapped(call)))
                    .build();
        }

        public void eval(Context context, MapView<Long, Integer> sizes, MapView<String, Row> waiting, Row input)
                throws Exception {
            TimeContext<Long> clock = context.timeContext(Long.class);
            long time = clock.time();
            int size = Optional.ofNullable(sizes.get(time)).orElse(0);
            waiting.put(
                    time + "/" + size,
                    Row.of(input.getField("$micros"), input.getField("$version"), input.getField("event")));
            sizes.put(time, size + 1);
            clock.registerOnTime(time);
        }

        public void onTimer(OnTimerContext context, MapView<Long, Integer> sizes, MapView<String, Row> waiting)
                throws Exception {
            long time = context.timeContext(Long.class).time();
            List<Row> due = new ArrayList<>();
            for (int index = sizes.get(time) - 1; index >= 0; index--) {
                due.add(waiting.get(time + "/" + index));
                waiting.remove(time + "/" + index);
            }
            sizes.remove(time);
            due.sort(ORDER);
            due.forEach(row -> collect(Row.of(row.getField(2))));
        }
    }

    private static DataType wrapped(CallContext call) {
        return DataTypes.ROW(DataTypes.FIELD("event", Sessions.field(call, "event")));
    }
}
