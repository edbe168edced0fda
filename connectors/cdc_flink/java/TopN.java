package cdc;

import java.nio.ByteBuffer;
import java.security.MessageDigest;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;
import java.util.EnumSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Optional;
import java.util.stream.Collectors;
import org.apache.flink.core.memory.MemorySegmentFactory;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.api.dataview.ListView;
import org.apache.flink.table.api.dataview.MapView;
import org.apache.flink.table.catalog.DataTypeFactory;
import org.apache.flink.table.connector.ChangelogMode;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.binary.BinaryRowData;
import org.apache.flink.table.data.binary.BinarySegmentUtils;
import org.apache.flink.table.data.conversion.RowRowConverter;
import org.apache.flink.table.data.utils.JoinedRowData;
import org.apache.flink.table.functions.ChangelogFunction;
import org.apache.flink.table.functions.ProcessTableFunction;
import org.apache.flink.table.runtime.typeutils.RowDataSerializer;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.inference.CallContext;
import org.apache.flink.table.types.inference.StateTypeStrategy;
import org.apache.flink.table.types.inference.StaticArgument;
import org.apache.flink.table.types.inference.StaticArgumentTrait;
import org.apache.flink.table.types.inference.TypeInference;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.types.Row;
import org.apache.flink.types.RowKind;

/**
 * The rows at some places in each partition of a changing table. A change below them costs the logarithm of its
 * partition's size: the first N rows are in a sorted list, and the rest in a heap.
 *
 * <p>Stored plans name this class, and their checkpoints hold its state. So its arguments and state must not change.
 */
public final class TopN extends ProcessTableFunction<RowData> implements ChangelogFunction {
    private static final int BRANCHES = 4;
    private static final long ROOT = 1;

    private transient RowRowConverter converter;
    private transient RowDataSerializer serializer;
    private transient Comparator<RowData> order;
    private transient MessageDigest digest;

    @Override
    public TypeInference getTypeInference(DataTypeFactory factory) {
        LinkedHashMap<String, StateTypeStrategy> state = new LinkedHashMap<>();
        state.put("first", StateTypeStrategy.of(call -> Optional.of(ListView.newListViewDataType(DataTypes.BYTES()))));
        state.put("rest", StateTypeStrategy.of(
                call -> Optional.of(MapView.newMapViewDataType(DataTypes.BIGINT(), DataTypes.BYTES()))));
        return TypeInference.newBuilder()
                .staticArguments(
                        StaticArgument.table("input", Row.class, false, EnumSet.of(
                                StaticArgumentTrait.SET_SEMANTIC_TABLE,
                                StaticArgumentTrait.OPTIONAL_PARTITION_BY,
                                StaticArgumentTrait.SUPPORT_UPDATES,
                                StaticArgumentTrait.REQUIRE_UPDATE_BEFORE)),
                        StaticArgument.scalar("numbered", DataTypes.BOOLEAN(), false),
                        StaticArgument.scalar("skipped", DataTypes.BIGINT(), false),
                        StaticArgument.scalar("n", DataTypes.BIGINT(), false),
                        StaticArgument.scalar("order_by", DataTypes.STRING(), false))
                .stateTypeStrategies(state)
                .outputTypeStrategy(call -> Optional.of(outputOf(call)))
                .build();
    }

    private static DataType outputOf(CallContext call) {
        DataType input = call.getTableSemantics(0).orElseThrow().dataType();
        List<DataType> fields = new ArrayList<>(DataType.getFieldDataTypes(input));
        if (call.getArgumentValue(1, Boolean.class).orElseThrow()) {
            fields.add(DataTypes.BIGINT().notNull());
        }
        return DataTypes.ROW(fields.toArray(new DataType[0])).notNull().bridgedTo(RowData.class);
    }

    @Override
    public ChangelogMode getChangelogMode(ChangelogContext context) {
        return ChangelogMode.all();
    }

    /** `orderBy` is such as "2 DESC LAST,0 ASC FIRST": each column's position, its direction, and where NULL goes. */
    public void eval(
            Context context, ListView<byte[]> first, MapView<Long, byte[]> places,
            Row input, Boolean numbered, Long skipped, Long n, String orderBy) throws Exception {
        if (order == null) {
            prepare(context.tableSemanticsFor("input").dataType(), orderBy);
        }
        Heap rest = new Heap(places);
        Node changed = nodeOf(input);
        boolean adds = input.getKind() == RowKind.INSERT || input.getKind() == RowKind.UPDATE_AFTER;
        if (adds ? rest.addBelowRoot(changed) : rest.remove(changed)) {
            return;
        }
        List<Node> before = new ArrayList<>();
        for (byte[] bytes : first.getList()) {
            before.add(new Node(bytes));
        }
        List<Node> after = new ArrayList<>(before);
        int at = 0;
        while (at < before.size() && !(adds ? changed.precedes(before.get(at)) : changed.isSame(before.get(at)))) {
            at++;
        }
        if (adds) {
            after.add(at, changed);
            if (after.size() > n) {
                rest.add(after.remove(after.size() - 1));
            }
        } else if (at < before.size()) {
            after.remove(at);
            Node next = rest.at(ROOT);
            if (next != null) {
                rest.remove(next);
                after.add(next);
            }
        }
        if (at < n) {
            first.clear();
            first.addAll(after.stream().map(each -> each.bytes).collect(Collectors.toList()));
        }
        // Every delete comes before any insert, so that no key is ever held twice. Rows that only move need none.
        long from = Math.max(at, skipped);
        if (from < n) {
            emit(RowKind.DELETE, before, numbered || !adds ? from : n - 1, numbered || adds ? n : from + 1, numbered);
            emit(RowKind.INSERT, after, numbered || adds ? from : n - 1, numbered || !adds ? n : from + 1, numbered);
        }
    }

    private void emit(RowKind kind, List<Node> rows, long from, long to, boolean numbered) {
        for (long index = from; index < Math.min(to, rows.size()); index++) {
            GenericRowData number = numbered ? GenericRowData.of(index + 1) : GenericRowData.of();
            collect(new JoinedRowData(kind, rows.get((int) index).row, number));
        }
    }

    private Node nodeOf(Row input) {
        BinaryRowData row = serializer.toBinaryRow(converter.toInternal(input));
        row.setRowKind(RowKind.INSERT);
        byte[] bytes = new byte[Long.BYTES + row.getSizeInBytes()];
        BinarySegmentUtils.copyToBytes(row.getSegments(), row.getOffset(), bytes, Long.BYTES, row.getSizeInBytes());
        return new Node(bytes);
    }

    private void prepare(DataType table, String orderBy) throws Exception {
        RowType type = (RowType) table.getLogicalType();
        converter = RowRowConverter.create(table);
        converter.open(getClass().getClassLoader());
        serializer = new RowDataSerializer(type);
        digest = MessageDigest.getInstance("SHA-256");
        order = (a, b) -> 0;
        for (String column : orderBy.isEmpty() ? new String[0] : orderBy.split(",")) {
            String[] words = column.split(" ");
            int position = Integer.parseInt(words[0]);
            RowData.FieldGetter getter = RowData.createFieldGetter(type.getTypeAt(position), position);
            Comparator<Object> values = words[1].equals("ASC") ? TopN::compare : (a, b) -> compare(b, a);
            order = order.thenComparing(getter::getFieldOrNull,
                    words[2].equals("LAST") ? Comparator.nullsLast(values) : Comparator.nullsFirst(values));
        }
    }

    @SuppressWarnings("unchecked")
    private static int compare(Object a, Object b) {
        if (a instanceof byte[]) {
            return Arrays.compareUnsigned((byte[]) a, (byte[]) b);
        }
        if (a instanceof Double || a instanceof Float) { // adding zero makes -0 equal to 0
            return Double.compare(((Number) a).doubleValue() + 0.0, ((Number) b).doubleValue() + 0.0);
        }
        return ((Comparable<Object>) a).compareTo(b);
    }

    /** How many copies of a row the heap has, and then the row in Flink's binary form. */
    private final class Node {
        final byte[] bytes;
        final BinaryRowData row = new BinaryRowData(serializer.getArity());
        private Long hash;

        Node(byte[] bytes) {
            this.bytes = bytes;
            row.pointTo(MemorySegmentFactory.wrap(bytes), Long.BYTES, bytes.length - Long.BYTES);
        }

        boolean precedes(Node other) {
            return order.compare(row, other.row) < 0;
        }

        boolean isSame(Node other) {
            return row.equals(other.row);
        }

        long copies() {
            return ByteBuffer.wrap(bytes).getLong();
        }

        Node withCopies(long copies) {
            return new Node(ByteBuffer.wrap(bytes.clone()).putLong(copies).array());
        }

        /** The next place on this row's own path. */
        long below(long place) {
            if (hash == null) {
                digest.update(bytes, Long.BYTES, bytes.length - Long.BYTES);
                hash = ByteBuffer.wrap(digest.digest()).getLong();
            }
            long branch = (hash >>> (Long.numberOfLeadingZeros(place) - 1)) & (BRANCHES - 1);
            return Math.multiplyExact(place, BRANCHES) + branch;
        }
    }

    /**
     * A tree in which no row comes before its parent. Each row lies somewhere on the path that its hash spells, so the
     * tree stays shallow, and a row is found with no index.
     */
    private final class Heap {
        private final MapView<Long, byte[]> places;

        Heap(MapView<Long, byte[]> places) {
            this.places = places;
        }

        /** False if it may belong among the first rows instead. */
        boolean addBelowRoot(Node node) throws Exception {
            Node root = at(ROOT);
            if (root == null || node.precedes(root)) {
                return false;
            }
            add(node);
            return true;
        }

        /** One copy. */
        void add(Node node) throws Exception {
            Node moving = node.withCopies(1);
            long place = ROOT;
            for (Node here; (here = at(place)) != null; place = moving.below(place)) {
                if (moving.isSame(here)) {
                    moving = here.withCopies(here.copies() + 1);
                    break;
                }
                if (moving.precedes(here)) {
                    places.put(place, moving.bytes);
                    moving = here;
                }
            }
            places.put(place, moving.bytes);
        }

        /** One copy. False if there is none. */
        boolean remove(Node node) throws Exception {
            long place = ROOT;
            for (Node here; (here = at(place)) != null; place = node.below(place)) {
                if (node.isSame(here)) {
                    if (here.copies() > 1) {
                        places.put(place, here.withCopies(here.copies() - 1).bytes);
                    } else {
                        refill(place);
                    }
                    return true;
                }
                if (node.precedes(here)) {
                    break;
                }
            }
            return false;
        }

        private void refill(long place) throws Exception {
            Node best = null;
            long from = 0;
            for (long child = place * BRANCHES; child < (place + 1) * BRANCHES; child++) {
                Node each = at(child);
                if (each != null && (best == null || each.precedes(best))) {
                    best = each;
                    from = child;
                }
            }
            if (best == null) {
                places.remove(place);
            } else {
                places.put(place, best.bytes);
                refill(from);
            }
        }

        Node at(long place) throws Exception {
            byte[] bytes = places.get(place);
            return bytes == null ? null : new Node(bytes);
        }
    }
}
