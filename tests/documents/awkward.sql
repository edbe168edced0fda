SELECT id, name LIKE '%1%' AS "50%", '$1 {x} %s' AS "Odd ""name""" FROM t0; -- the end

SELECT "P".id, (SELECT count(*) FROM public."t1" AS "t0" WHERE "t0".a = "P".id) AS n FROM ONLY t0 "P" -- the end

SELECT id, v FROM t0 WHERE NOT EXISTS (SELECT 1 FROM t1 WHERE t1.a = t0.id) AND id NOT IN (SELECT b FROM t2 WHERE v = 1)

SELECT t0.id FROM t0 LEFT JOIN t1 ON t1.a = t0.id WHERE t1.id IS NULL

SELECT id FROM t0 WHERE a IN (SELECT a FROM t1) ORDER BY v, id LIMIT 3

SELECT id FROM t0 WHERE id > (SELECT min(v) FROM t1) ORDER BY id OFFSET 2

SELECT id FROM (SELECT id, v FROM t0 ORDER BY v, id) q WHERE EXISTS (SELECT FROM t1) ORDER BY v, id FETCH FIRST 3 ROWS ONLY

(SELECT id FROM t0) UNION (SELECT id FROM t1) ORDER BY 1 LIMIT 4

(SELECT id, v FROM t0 ORDER BY v, id) LIMIT 3

SELECT id FROM t0 UNION SELECT a FROM t1 INTERSECT SELECT v FROM t2 WHERE v > 0

SELECT id, count(*) AS n FROM (SELECT a AS id FROM t0 EXCEPT ALL SELECT a FROM t1) q WHERE id > 0 GROUP BY id

SELECT id, t1.v, t2.name FROM t0 FULL JOIN t1 USING (id) FULL JOIN t2 USING (id)

SELECT id, n FROM t0 NATURAL LEFT JOIN (SELECT a, count(*) AS n FROM t1 GROUP BY a) g

SELECT t0.id, sum(t2.v) AS n FROM t0 LEFT JOIN t1 JOIN t2 ON t2.a = t1.b ON t1.a = t0.id GROUP BY t0.id

SELECT t0.id, sum(t1.v) AS n FROM t2 JOIN t1 ON t2.a = t1.b RIGHT JOIN t0 ON t1.a = t0.id GROUP BY 1

SELECT t0.id, sum(j.v) AS n FROM t0 LEFT JOIN (t1 JOIN (SELECT a FROM t2) s USING (a)) j ON j.b = t0.id GROUP BY 1

SELECT t0.id, count(t2.id) AS n FROM t0, t1 LEFT JOIN t2 ON t2.a = t1.id WHERE t1.a = t0.b GROUP BY 1

SELECT t0.id, sum(t1.v) AS n FROM t0 LEFT JOIN t1 ON t1.name::int = t0.id GROUP BY 1

SELECT t0.id, sum(t1.v) AS n FROM t0 LEFT JOIN t1 ON t1.name = t0.name COLLATE "C" GROUP BY 1

SELECT t0.id, sum(t1.v) AS n FROM t0 LEFT JOIN t1 ON 'x' || t1.name = 'x' || CAST(t0.a AS varchar) GROUP BY 1

SELECT t0.id, sum(t1.v) AS n FROM t0 LEFT JOIN t1 ON t1.a IS NOT DISTINCT FROM t0.a GROUP BY 1

SELECT t0.id, sum(t1.v) AS n FROM t0 LEFT JOIN t1 ON t1.a = t0.a IS NULL GROUP BY 1

SELECT t0.id, sum(t1.v) AS n FROM t0 LEFT JOIN t1 ON t1.v BETWEEN 2 AND 7 AND t1.a = t0.id OR t1.b = t0.id GROUP BY 1

SELECT t0.id, sum(t1.v) AS n FROM t0 LEFT JOIN t1 ON t1.a IN (t0.a, t0.b) GROUP BY 1

SELECT id, (SELECT sum(v) FROM t1 WHERE t1.a = ANY (t0.list) IS NOT TRUE) AS n FROM t0

SELECT id, (SELECT sum(v) FROM t1 WHERE t1.a = ANY (t0.list[1:1] || t0.a)) AS n FROM t0

SELECT id, (SELECT sum(v) FROM t1 WHERE t0.list <@ ARRAY[t1.a]) AS n FROM t0

SELECT id, (SELECT sum(v) FROM t1 WHERE ARRAY[t1.a] <@ t0.list) AS n FROM t0

SELECT id, (SELECT sum(v) FROM t1 WHERE (SELECT list FROM t2 WHERE t2.id = t0.a) @> ARRAY[t1.a]) AS n FROM t0

SELECT id, (SELECT sum(v) FROM t1 WHERE t1.a = ALL (SELECT a FROM t2 WHERE t2.b = t0.id)) AS n FROM t0

SELECT id, (SELECT sum(v) FROM t1 WHERE t1.a = SOME (SELECT unnest(list) FROM t2 WHERE t2.b = t0.id)) AS n FROM t0

SELECT id FROM t0 WHERE a IN (SELECT a FROM t1 WHERE v > 3) IS NOT TRUE AND EXISTS (SELECT FROM t2 WHERE a = t0.id) = false

SELECT DISTINCT ON (t1.a) t1.a AS id, t2.v FROM t1 LEFT JOIN t2 ON t2.id = t1.b WHERE t1.a > 0 ORDER BY t1.a, t1.id DESC

SELECT DISTINCT ON (id) a AS id, v FROM t1 WHERE a > 0 ORDER BY id, t1.id

SELECT id, v FROM (SELECT *, row_number() OVER (PARTITION BY a ORDER BY v, id) AS n FROM t0) q WHERE n = 1

SELECT id, sum(v) FILTER (WHERE a > 2) OVER (ORDER BY id) AS n, count(*) OVER w AS m FROM t0 WINDOW w AS (PARTITION BY id)

SELECT id, rank() OVER (w ORDER BY id) AS n FROM t0 WINDOW w AS (PARTITION BY a)

SELECT a AS id, max(count(*)) OVER () AS n FROM t1 WHERE a > 0 GROUP BY a

WITH t1 AS MATERIALIZED (SELECT a, sum(v) AS v FROM t1 GROUP BY a)
SELECT id, one.v, other.v AS w FROM t0 LEFT JOIN t1 one ON one.a = t0.a LEFT JOIN t1 other ON other.a = t0.b

SELECT t0.id, n FROM t0 CROSS JOIN LATERAL (
  SELECT sum(v) AS n FROM (SELECT v FROM t1 WHERE a = t0.id UNION ALL SELECT v FROM t2 WHERE b = t0.a) u) l

SELECT t0.id, (SELECT jsonb_agg(t1 ORDER BY id) FROM t1 WHERE ROW(a, b) = ROW(t0.a, t0.b) OR (t1).v = t0.id) AS n FROM t0

SELECT t0.id, sum(t1.v) AS n FROM t0, generate_series(1, t0.a) g JOIN t1 ON t1.id = g GROUP BY 1

SELECT t0.id, sum(t1.v) AS n FROM t0, LATERAL (VALUES (t0.a), (t0.b)) x (a) JOIN t1 USING (a) GROUP BY 1

SELECT e AS id, count(*) AS n FROM t0, unnest(list) e WHERE e > 0 GROUP BY e

SELECT lower('P''{') || id AS id, v FROM t0 UNION ALL SELECT E'q\'' || id, v FROM t1 UNION ALL SELECT $$r$$ || id, v FROM t2

SELECT 'p''{%}' || id AS id, v FROM t0 UNION ALL SELECT id || '/' || 007, v FROM t1

SELECT c.x AS id, count(t1.id) AS n FROM t0 c (x, id) LEFT JOIN t1 ON t1.a = c.id GROUP BY 1
