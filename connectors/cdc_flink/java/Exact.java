package cdc;

import java.math.BigDecimal;
import java.math.BigInteger;
import java.math.MathContext;
import java.math.RoundingMode;
import java.util.HashMap;
import java.util.Map;
import org.apache.flink.table.functions.AggregateFunction;
import org.apache.flink.table.functions.ScalarFunction;

/**
 * Postgres's arithmetic. A numeric is carried as text, since Flink's DECIMAL has 38 digits and one scale.
 *
 * <p>A division by zero gives NULL. An error would stop the stream at a state that a window only passes through.
 */
public final class Exact {
    private static final String NAN = "NaN";
    private static final String INFINITY = "Infinity";
    private static final String MINUS_INFINITY = "-Infinity";

    public static final class Numeric extends ScalarFunction {
        public String eval(String operator, String left, String right) {
            if (left == null || right == null) {
                return null;
            }
            if (!isFinite(left) || !isFinite(right)) {
                return beyondFinite(operator, Double.parseDouble(left), Double.parseDouble(right));
            }
            BigDecimal result = apply(operator, parse(left), parse(right));
            return result == null ? null : result.toPlainString();
        }

        private static BigDecimal apply(String operator, BigDecimal a, BigDecimal b) {
            switch (operator) {
                case "+": return a.add(b);
                case "-": return a.subtract(b);
                case "*": return a.multiply(b);
                case "/": return b.signum() == 0 ? null : divide(a, b);
                case "%": return b.signum() == 0 ? null : a.remainder(b).setScale(Math.max(a.scale(), b.scale()));
                case "abs": return a.abs();
                case "sign": return BigDecimal.valueOf(a.signum());
                case "trim": return a.stripTrailingZeros();
                case "round": return a.setScale(b.intValueExact(), RoundingMode.HALF_UP);
                case "round_even": return a.setScale(b.intValueExact(), RoundingMode.HALF_EVEN);
                case "truncate": return a.setScale(b.intValueExact(), RoundingMode.DOWN);
                case "floor": return a.setScale(0, RoundingMode.FLOOR);
                case "ceil": return a.setScale(0, RoundingMode.CEILING);
                case "of_float": // to so many significant digits
                    MathContext digits = new MathContext(b.intValueExact(), RoundingMode.HALF_EVEN);
                    return new BigDecimal(a.doubleValue(), digits).stripTrailingZeros();
                case "within": // so many digits before the point
                    if (a.signum() != 0 && a.precision() - a.scale() > b.intValueExact()) {
                        throw new ArithmeticException("numeric field overflow: a CAST in `compute` has too few digits");
                    }
                    return a;
                default: throw new IllegalArgumentException(operator);
            }
        }

        private static String beyondFinite(String operator, double a, double b) {
            switch (operator) {
                case "+": return Double.toString(a + b);
                case "-": return Double.toString(a - b);
                case "*": return Double.toString(a * b);
                case "/": return b == 0 ? null : Double.toString(a / b);
                case "%": return b == 0 ? null : Double.toString(a % b);
                case "abs": return Double.toString(Math.abs(a));
                case "sign": return Double.toString(Math.signum(a));
                default: return Double.toString(a);
            }
        }
    }

    /** Flink's own operators wrap around. */
    public static final class Bigint extends ScalarFunction {
        public Long eval(String operator, Long a, Long b) {
            if (a == null || b == null) {
                return null;
            }
            try {
                switch (operator) {
                    case "+": return Math.addExact(a, b);
                    case "-": return Math.subtractExact(a, b);
                    case "*": return Math.multiplyExact(a, b);
                    case "/": return b == 0 ? null : (Long) (b == -1 ? Math.negateExact(a) : a / b);
                    case "%": return b == 0 ? null : (Long) (a % b);
                    default: throw new IllegalArgumentException(operator);
                }
            } catch (ArithmeticException overflow) {
                throw new ArithmeticException("bigint out of range: in `compute`, cast an operand to DECIMAL");
            }
        }
    }

    /** Text that sorts as Postgres sorts the number, and is the same for equal numbers. It has no space. */
    public static final class SortKey extends ScalarFunction {
        private static final int MIDDLE = 500_000; // so that every exponent has six digits

        public String eval(String text) {
            if (text == null) {
                return null;
            }
            if (!isFinite(text)) {
                return text.equals(MINUS_INFINITY) ? "a" : text.equals(INFINITY) ? "e" : "f";
            }
            BigDecimal number = new BigDecimal(text).stripTrailingZeros();
            int exponent = number.precision() - number.scale();
            if (number.signum() >= 0) {
                return number.signum() == 0 ? "c" : "d" + (MIDDLE + exponent) + number.unscaledValue();
            }
            StringBuilder key = new StringBuilder("b").append(MIDDLE - exponent);
            number.unscaledValue().abs().toString().chars().forEach(digit -> key.append('9' - digit));
            return key.append('~').toString();
        }
    }

    /** From the count of the values, their sum, and the sum of their squares. */
    public static final class Variance extends ScalarFunction {
        public String eval(String function, Long count, String sum, String squares) {
            long freedom = count - (function.endsWith("_POP") ? 0 : 1);
            if (freedom <= 0) {
                return null;
            }
            if (!isFinite(sum)) {
                return NAN;
            }
            BigDecimal n = BigDecimal.valueOf(count);
            BigDecimal spread = n.multiply(parse(squares)).subtract(parse(sum).pow(2));
            if (spread.signum() <= 0) {
                return "0";
            }
            BigDecimal variance = divide(spread, n.multiply(BigDecimal.valueOf(freedom)));
            if (!function.startsWith("STDDEV")) {
                return variance.toPlainString();
            }
            int scale = variance.scale();
            BigInteger root = variance.movePointRight(2 * (scale + 1)).toBigIntegerExact().sqrt();
            return new BigDecimal(root, scale + 1).setScale(scale, RoundingMode.HALF_UP).toPlainString();
        }
    }

    public static final class Total {
        public String finite = "0";
        /** How many values have each scale, since the sum has the largest. The other keys are NaN and the infinities. */
        public Map<String, Long> counts = new HashMap<>();
    }

    /** It never rounds, so a value that is taken back leaves nothing behind. */
    public static class Sum extends AggregateFunction<String, Total> {
        BigDecimal term(BigDecimal value) {
            return value;
        }

        @Override
        public Total createAccumulator() {
            return new Total();
        }

        public void accumulate(Total total, String value) {
            add(total, value, 1);
        }

        public void retract(Total total, String value) {
            add(total, value, -1);
        }

        public void merge(Total total, Iterable<Total> others) {
            for (Total other : others) {
                total.finite = new BigDecimal(total.finite).add(new BigDecimal(other.finite)).toString();
                other.counts.forEach((key, count) -> count(total, key, count));
            }
        }

        @Override
        public String getValue(Total total) {
            boolean high = total.counts.containsKey(INFINITY);
            boolean low = total.counts.containsKey(MINUS_INFINITY);
            if (total.counts.containsKey(NAN) || high && low) {
                return NAN;
            }
            if (high || low) {
                return high ? INFINITY : MINUS_INFINITY;
            }
            if (total.counts.isEmpty()) {
                return null;
            }
            int scale = total.counts.keySet().stream().mapToInt(Integer::parseInt).max().getAsInt();
            return new BigDecimal(total.finite).setScale(scale).toPlainString();
        }

        private void add(Total total, String value, int sign) {
            if (value != null && isFinite(value)) {
                BigDecimal term = term(parse(value));
                total.finite = new BigDecimal(total.finite).add(sign < 0 ? term.negate() : term).toString();
                count(total, Integer.toString(term.scale()), sign);
            } else if (value != null) {
                count(total, value, sign);
            }
        }

        private static void count(Total total, String key, long change) {
            total.counts.merge(key, change, (a, b) -> a + b == 0 ? null : (Long) (a + b));
        }
    }

    public static final class Squares extends Sum {
        @Override
        BigDecimal term(BigDecimal value) {
            return value.pow(2);
        }
    }

    private static boolean isFinite(String text) {
        return !text.equals(NAN) && !text.endsWith(INFINITY);
    }

    private static BigDecimal parse(String text) {
        BigDecimal number = new BigDecimal(text);
        return number.scale() < 0 ? number.setScale(0) : number;
    }

    /** Postgres guesses the quotient's size from the leading digits in base 10,000, and keeps 16 digits past that. */
    private static BigDecimal divide(BigDecimal a, BigDecimal b) {
        int weight = weight(a) - weight(b) - (leadingDigit(a) <= leadingDigit(b) ? 1 : 0);
        int scale = Math.max(16 - 4 * weight, Math.max(a.scale(), b.scale()));
        return a.divide(b, Math.min(scale, 1000), RoundingMode.HALF_UP);
    }

    private static int weight(BigDecimal number) {
        return number.signum() == 0 ? 0 : Math.floorDiv(number.precision() - number.scale() - 1, 4);
    }

    private static int leadingDigit(BigDecimal number) {
        return number.abs().movePointLeft(4 * weight(number)).intValue();
    }
}
