package cdc;

import java.math.BigDecimal;
import java.math.MathContext;
import org.apache.flink.table.functions.AggregateFunction;

/** Aggregates of floats that round only their result. Flink's own keep a trace of a 1e20 or a NaN that is taken back. */
public final class Floats {
    public static final class Totals {
        public long count;
        public long high; // NaN counts as both infinities, whose sum it is
        public long low;
        public String sum = "0";
        public String squares = "0";
    }

    public static class Sum extends AggregateFunction<Double, Totals> {
        @Override
        public Totals createAccumulator() {
            return new Totals();
        }

        public void accumulate(Totals totals, Double value) {
            add(totals, value, 1);
        }

        public void retract(Totals totals, Double value) {
            add(totals, value, -1);
        }

        public void merge(Totals totals, Iterable<Totals> others) {
            for (Totals other : others) {
                totals.count += other.count;
                totals.high += other.high;
                totals.low += other.low;
                totals.sum = plus(totals.sum, new BigDecimal(other.sum));
                totals.squares = plus(totals.squares, new BigDecimal(other.squares));
            }
        }

        @Override
        public Double getValue(Totals totals) {
            if (totals.count == 0) {
                return null;
            }
            double infinite = (totals.high > 0 ? Double.POSITIVE_INFINITY : 0) + (totals.low > 0 ? Double.NEGATIVE_INFINITY : 0);
            return infinite == 0 ? Double.parseDouble(totals.sum) : infinite;
        }

        void addFinite(Totals totals, BigDecimal value, int sign) {
            totals.sum = plus(totals.sum, sign < 0 ? value.negate() : value);
        }

        private void add(Totals totals, Double value, int sign) {
            if (value == null) {
                return;
            }
            totals.count += sign;
            if (Double.isFinite(value)) {
                addFinite(totals, new BigDecimal(value), sign);
            } else {
                totals.high += value < 0 ? 0 : sign;
                totals.low += value > 0 ? 0 : sign;
            }
        }
    }

    public static final class Avg extends Sum {
        @Override
        public Double getValue(Totals totals) {
            return totals.count == 0 ? null : (Double) (super.getValue(totals) / totals.count);
        }
    }

    public static class VarPop extends Sum {
        @Override
        public Double getValue(Totals totals) {
            return variance(totals, totals.count);
        }

        @Override
        void addFinite(Totals totals, BigDecimal value, int sign) {
            super.addFinite(totals, value, sign);
            totals.squares = plus(totals.squares, value.multiply(sign < 0 ? value.negate() : value));
        }
    }

    public static final class VarSamp extends VarPop {
        @Override
        public Double getValue(Totals totals) {
            return variance(totals, totals.count - 1);
        }
    }

    public static final class StddevPop extends VarPop {
        @Override
        public Double getValue(Totals totals) {
            return root(variance(totals, totals.count));
        }
    }

    public static final class StddevSamp extends VarPop {
        @Override
        public Double getValue(Totals totals) {
            return root(variance(totals, totals.count - 1));
        }
    }

    private static Double variance(Totals totals, long freedom) {
        if (freedom <= 0) {
            return null;
        }
        if (totals.high + totals.low > 0) {
            return Double.NaN;
        }
        BigDecimal count = BigDecimal.valueOf(totals.count);
        BigDecimal spread = count.multiply(new BigDecimal(totals.squares)).subtract(new BigDecimal(totals.sum).pow(2));
        return spread.divide(count.multiply(BigDecimal.valueOf(freedom)), MathContext.DECIMAL128).doubleValue();
    }

    private static Double root(Double variance) {
        return variance == null ? null : (Double) Math.sqrt(variance);
    }

    private static String plus(String total, BigDecimal term) {
        return new BigDecimal(total).add(term).stripTrailingZeros().toString();
    }
}
