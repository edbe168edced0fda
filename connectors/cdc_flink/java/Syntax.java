package cdc;

import java.time.DateTimeException;
import java.time.ZoneId;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.TimeZone;
import org.apache.calcite.config.Lex;
import org.apache.calcite.rel.type.RelDataType;
import org.apache.calcite.sql.SqlCall;
import org.apache.calcite.sql.SqlCharStringLiteral;
import org.apache.calcite.sql.SqlIdentifier;
import org.apache.calcite.sql.SqlLiteral;
import org.apache.calcite.sql.SqlNode;
import org.apache.calcite.sql.SqlNodeList;
import org.apache.calcite.sql.SqlNumericLiteral;
import org.apache.calcite.sql.dialect.AnsiSqlDialect;
import org.apache.calcite.sql.parser.SqlParseException;
import org.apache.calcite.sql.parser.SqlParser;
import org.apache.calcite.sql.parser.SqlParserPos;
import org.apache.calcite.sql.validate.SqlValidator;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ArrayNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.JsonNodeFactory;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.flink.sql.parser.impl.FlinkSqlParserImpl;
import org.apache.flink.sql.parser.validate.FlinkSqlConformance;
import org.apache.flink.table.api.internal.TableEnvironmentImpl;
import org.apache.flink.table.planner.calcite.FlinkPlannerImpl;
import org.apache.flink.table.planner.delegation.PlannerBase;

/** Gives planner.py the trees of Flink's own parser, as JSON. No job uses it. */
public final class Syntax {
    private static final SqlParser.Config FLINK = SqlParser.config()
            .withParserFactory(FlinkSqlParserImpl.FACTORY)
            .withConformance(FlinkSqlConformance.DEFAULT)
            .withLex(Lex.JAVA)
            .withIdentifierMaxLength(256);

    private final Map<String, String> types = new HashMap<>(); // by place in the text

    public static String expression(String text) throws SqlParseException {
        return new Syntax().tree(SqlParser.create(text, FLINK).parseExpression()).toString();
    }

    public static String untypedQuery(String text) throws SqlParseException {
        return new Syntax().tree(SqlParser.create(text, FLINK).parseQuery()).toString();
    }

    public static String query(TableEnvironmentImpl environment, String text) throws SqlParseException {
        FlinkPlannerImpl planner = ((PlannerBase) environment.getPlanner()).createFlinkPlanner();
        Syntax syntax = new Syntax();
        // Validation rewrites the tree, so only its types are taken.
        syntax.noteTypes(planner.validate(planner.parser().parse(text)), planner.getOrCreateSqlValidator());
        return syntax.tree(SqlParser.create(text, FLINK).parseQuery()).toString();
    }

    /** CONVERT_TZ looks a zone up in the older way, which gives GMT for any name that it does not know. */
    public static boolean knowsZone(String name, boolean olderWay) {
        if (olderWay) {
            return name.matches("GMT0?") || !TimeZone.getTimeZone(name).getID().equals("GMT");
        }
        try {
            return ZoneId.of(name) != null;
        } catch (DateTimeException unknown) {
            return false;
        }
    }

    private void noteTypes(SqlNode node, SqlValidator validator) {
        if (node instanceof SqlNodeList || node instanceof SqlCall) {
            List<SqlNode> parts = node instanceof SqlCall ? ((SqlCall) node).getOperandList() : (SqlNodeList) node;
            parts.forEach(each -> noteTypes(each, validator));
        }
        try {
            RelDataType type = node == null ? null : validator.getValidatedNodeTypeIfKnown(node);
            if (type != null) {
                types.putIfAbsent(span(node), type.toString());
            }
        } catch (RuntimeException noValue) { // such as an alias, or the window of an OVER
            return;
        }
    }

    private static String span(SqlNode node) {
        SqlParserPos at = node.getParserPosition();
        return List.of(at.getLineNum(), at.getColumnNum(), at.getEndLineNum(), at.getEndColumnNum()).toString();
    }

    private ObjectNode tree(SqlNode node) {
        ObjectNode json = JsonNodeFactory.instance.objectNode()
                .put("kind", node.getKind().name())
                .put("type", types.getOrDefault(span(node), ""))
                .put("line", node.getParserPosition().getLineNum() - 1)
                .put("column", node.getParserPosition().getColumnNum() - 1);
        if (node instanceof SqlCall) {
            SqlCall call = (SqlCall) node;
            ArrayNode operands = json.putArray("operands");
            SqlNode[] places = call.getOperandList().stream().map(each -> place(each, operands)).toArray(SqlNode[]::new);
            SqlLiteral quantifier = call.getFunctionQuantifier();
            json.put("distinct", quantifier != null && "DISTINCT".equals(quantifier.toValue()));
            json.put("name", call.getOperator().getName().toUpperCase(Locale.ROOT));
            try {
                return json.put("template", call.getOperator().createCall(quantifier, SqlParserPos.ZERO, places).toString());
            } catch (RuntimeException | AssertionError clause) { // such as a JOIN, which takes only its own parts
                return json;
            }
        }
        if (node instanceof SqlCharStringLiteral) {
            return json.put("kind", "STRING").put("name", ((SqlLiteral) node).getValueAs(String.class));
        }
        if (node instanceof SqlNumericLiteral) {
            json.put("kind", "NUMBER");
        } else if (node instanceof SqlIdentifier) {
            String quoted = node.toSqlString(AnsiSqlDialect.DEFAULT).getSql();
            return json.put("name", String.join(".", ((SqlIdentifier) node).names)).put("template", quoted);
        }
        return json.put("template", node.toString());
    }

    /** Moves an operand that has a value to `operands`, and returns what stands for it. Keywords and types stay. */
    private SqlNode place(SqlNode operand, ArrayNode operands) {
        if (operand instanceof SqlNodeList) {
            SqlNodeList places = new SqlNodeList(SqlParserPos.ZERO);
            ((SqlNodeList) operand).forEach(each -> places.add(place(each, operands)));
            return places;
        }
        boolean keyword = operand instanceof SqlLiteral && ((SqlLiteral) operand).getValue() instanceof Enum;
        if (keyword || !(operand instanceof SqlCall || operand instanceof SqlIdentifier || operand instanceof SqlLiteral)) {
            return operand;
        }
        operands.add(tree(operand));
        return new SqlIdentifier("$" + (operands.size() - 1), SqlParserPos.ZERO);
    }
}
