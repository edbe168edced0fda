package cdc;

import java.util.ArrayList;
import java.util.EnumSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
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

/**
 * The events of the sessions that are still open, for early results. Flink's own sessions give only final ones.
 *
 * <p>It takes two functions, because one that has timers may not retract.
 */
public final class Sessions {
    /** Says which session each event joins, and that it leaves when the session merges or closes. */
    public static final class Moves extends ProcessTableFunction<Row> {
        @Override
        public TypeInference getTypeInference(DataTypeFactory factory) {
            DataType extent = DataTypes.ROW(DataTypes.BIGINT(), DataTypes.BIGINT()); // its end, and its events
            LinkedHashMap<String, StateTypeStrategy> state = new LinkedHashMap<>();
            state.put("sessions", StateTypeStrategy.of(
                    call -> Optional.of(MapView.newMapViewDataType(DataTypes.BIGINT(), extent))));
            state.put("events", StateTypeStrategy.of(
                    call -> Optional.of(MapView.newMapViewDataType(DataTypes.STRING(), field(call, "event")))));
            return TypeInference.newBuilder()
                    .staticArguments(
                            StaticArgument.table("input", Row.class, false, EnumSet.of(
                                    StaticArgumentTrait.SET_SEMANTIC_TABLE,
                                    StaticArgumentTrait.OPTIONAL_PARTITION_BY,
                                    StaticArgumentTrait.REQUIRE_ON_TIME)),
                            StaticArgument.scalar("gap", DataTypes.BIGINT(), false))
                    .stateTypeStrategies(state)
                    .outputTypeStrategy(call -> Optional.of(DataTypes.ROW(
                            DataTypes.FIELD("event", field(call, "event")),
                            DataTypes.FIELD("since", DataTypes.BIGINT()),
                            DataTypes.FIELD("joins", DataTypes.BOOLEAN()))))
                    .build();
        }

        public void eval(Context context, MapView<Long, Row> sessions, MapView<String, Row> events, Row input, Long gap)
                throws Exception {
            TimeContext<Long> clock = context.timeContext(Long.class);
            long time = clock.time();
            long start = time;
            long end = time + gap;
            List<Long> touched = new ArrayList<>();
            for (Map.Entry<Long, Row> session : sessions.entries()) {
                long otherEnd = session.getValue().getFieldAs(0);
                if (session.getKey() <= time + gap && time <= otherEnd) {
                    touched.add(session.getKey());
                    start = Math.min(start, session.getKey());
                    end = Math.max(end, otherEnd);
                }
            }
            long size = touched.contains(start) ? sessions.get(start).<Long>getFieldAs(1) : 0;
            for (long other : touched) {
                if (other != start) {
                    for (Row event : empty(sessions, events, other)) {
                        add(events, start, size++, event);
                    }
                }
            }
            add(events, start, size++, input.getFieldAs("event"));
            sessions.put(start, Row.of(end, size));
            clock.registerOnTime(end - 1); // when Flink's own session gives the final result
        }

        public void onTimer(OnTimerContext context, MapView<Long, Row> sessions, MapView<String, Row> events)
                throws Exception {
            long now = context.timeContext(Long.class).time();
            List<Long> closed = new ArrayList<>();
            for (Map.Entry<Long, Row> session : sessions.entries()) {
                if (session.getValue().<Long>getFieldAs(0) - 1 <= now) {
                    closed.add(session.getKey());
                }
            }
            for (long start : closed) {
                empty(sessions, events, start);
            }
        }

        private void add(MapView<String, Row> events, long start, long index, Row event) throws Exception {
            events.put(start + "/" + index, event);
            collect(Row.of(event, start, true));
        }

        private List<Row> empty(MapView<Long, Row> sessions, MapView<String, Row> events, long start) throws Exception {
            List<Row> taken = new ArrayList<>();
            for (long index = sessions.get(start).<Long>getFieldAs(1) - 1; index >= 0; index--) {
                Row event = events.get(start + "/" + index);
                events.remove(start + "/" + index);
                collect(Row.of(event, start, false));
                taken.add(event);
            }
            sessions.remove(start);
            return taken;
        }
    }

    /** Turns those moves into a table, which any aggregate can follow. */
    public static final class Members extends ProcessTableFunction<Row> implements ChangelogFunction {
        @Override
        public TypeInference getTypeInference(DataTypeFactory factory) {
            return TypeInference.newBuilder()
                    .staticArguments(StaticArgument.table("input", Row.class, false, EnumSet.of(
                            StaticArgumentTrait.SET_SEMANTIC_TABLE, StaticArgumentTrait.OPTIONAL_PARTITION_BY)))
                    .outputTypeStrategy(call -> Optional.of(DataTypes.ROW(
                            DataTypes.FIELD("event", field(call, "event")),
                            DataTypes.FIELD("since", DataTypes.BIGINT()))))
                    .build();
        }

        @Override
        public ChangelogMode getChangelogMode(ChangelogContext context) {
            return ChangelogMode.all();
        }

        public void eval(Row move) {
            RowKind kind = move.<Boolean>getFieldAs("joins") ? RowKind.INSERT : RowKind.DELETE;
            collect(Row.ofKind(kind, move.getField("event"), move.getField("since")));
        }
    }

    static DataType field(CallContext call, String name) {
        DataType input = call.getTableSemantics(0).orElseThrow().dataType();
        return DataType.getFieldDataTypes(input).get(DataType.getFieldNames(input).indexOf(name));
    }
}
