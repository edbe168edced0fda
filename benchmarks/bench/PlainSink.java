package bench;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.charset.StandardCharsets;
import java.util.ArrayDeque;
import java.util.Collection;
import java.util.Collections;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.connector.Task;
import org.apache.kafka.connect.errors.ConnectException;
import org.apache.kafka.connect.sink.SinkConnector;
import org.apache.kafka.connect.sink.SinkRecord;
import org.apache.kafka.connect.sink.SinkTask;
import redis.clients.jedis.Jedis;
import redis.clients.jedis.Pipeline;

/**
 * The least that a sink of Kafka Connect can do with Debezium's inserts: it writes each new row to an index, or to a
 * Redis hash, in bulk. It takes records as bytes, and so is spared the converter and transforms that a real one needs.
 */
public class PlainSink extends SinkConnector {
    private static final ObjectMapper JSON = new ObjectMapper();
    private Map<String, String> settings;

    @Override public String version() { return "1"; }
    @Override public ConfigDef config() { return new ConfigDef(); }
    @Override public void start(Map<String, String> settings) { this.settings = settings; }
    @Override public void stop() {}
    @Override public List<Map<String, String>> taskConfigs(int tasks) { return Collections.nCopies(tasks, settings); }

    @Override
    public Class<? extends Task> taskClass() {
        return settings.get("url").startsWith("redis") ? ToRedis.class : ToIndex.class;
    }

    private static JsonNode row(SinkRecord record) {
        try {
            return JSON.readTree((byte[]) record.value()).get("after");
        } catch (IOException error) {
            throw new ConnectException(error);
        }
    }

    /** One bulk request for each poll. The offset is the version, so that requests may overlap. */
    public static class ToIndex extends SinkTask {
        private static final int IN_FLIGHT = 4;
        private final HttpClient client = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
        private final Deque<CompletableFuture<HttpResponse<String>>> sent = new ArrayDeque<>();
        private URI bulk;

        @Override public String version() { return "1"; }
        @Override public void stop() {}
        @Override public void flush(Map<TopicPartition, OffsetAndMetadata> offsets) { await(0); }

        @Override
        public void start(Map<String, String> settings) {
            bulk = URI.create(settings.get("url") + "/" + settings.get("target") + "/_bulk?filter_path=errors");
        }

        @Override
        public void put(Collection<SinkRecord> records) {
            if (records.isEmpty()) return;
            var body = new ByteArrayOutputStream(records.size() * 400);
            for (SinkRecord record : records) {
                JsonNode row = row(record);
                String action = "{\"index\":{\"_id\":\"" + row.get("id").asText()
                    + "\",\"version_type\":\"external\",\"version\":" + record.kafkaOffset() + "}}\n";
                body.writeBytes(action.getBytes(StandardCharsets.UTF_8));
                try {
                    JSON.writeValue(body, row);
                } catch (IOException error) {
                    throw new ConnectException(error);
                }
                body.write('\n');
            }
            var request = HttpRequest.newBuilder(bulk).header("content-type", "application/x-ndjson")
                .POST(HttpRequest.BodyPublishers.ofByteArray(body.toByteArray())).build();
            await(IN_FLIGHT - 1);
            sent.add(client.sendAsync(request, HttpResponse.BodyHandlers.ofString()));
        }

        private void await(int left) {
            while (sent.size() > left) {
                String answer = sent.remove().join().body();
                if (!answer.equals("{\"errors\":false}")) throw new ConnectException(answer);
            }
        }
    }

    /** One pipeline of HSET for each poll, with no version and no record of what was written. */
    public static class ToRedis extends SinkTask {
        private Jedis redis;
        private String prefix;

        @Override public String version() { return "1"; }
        @Override public void stop() { redis.close(); }

        @Override
        public void start(Map<String, String> settings) {
            redis = new Jedis(URI.create(settings.get("url")), 120_000);
            prefix = settings.get("target");
        }

        @Override
        public void put(Collection<SinkRecord> records) {
            try (Pipeline pipeline = redis.pipelined()) {
                for (SinkRecord record : records) {
                    Map<String, String> fields = new HashMap<>();
                    row(record).properties().forEach(each -> fields.put(each.getKey(), each.getValue().asText()));
                    pipeline.hset(prefix + fields.get("id"), fields);
                }
            }
        }
    }
}
