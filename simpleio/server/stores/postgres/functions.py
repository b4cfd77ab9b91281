"""The functions through which the PostgreSQL store reads and changes its tables. Nothing else touches them.

Each trip is one statement outside any transaction, so no lock outlives it and a pooler may give each to
another backend. The work is in PL/pgSQL functions, whose plans the server keeps without prepared statements.
A commit locks its records in the order of their keys, and then bodies in the order of theirs. Since every
commit does, none can deadlock with another. A body counts its entries under that lock, so exactly one commit
sees the count reach zero.

``{prefix}`` is the schema and the format's number. A change here needs a new format: see `schema`.
"""

# A queue's tables swing between empty and large, and a plan made while they were empty would read all their
# rows. These settings leave the planner only the indexes. For the same reason a list of ranges is looked up
# one by one (`OFFSET 0`), and changed by address (`ctid`): given them all, it may filter a whole record.
PLPGSQL = """LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET plan_cache_mode = force_generic_plan SET lock_timeout = '4s'"""

FUNCTIONS = """
CREATE FUNCTION {prefix}clock() RETURNS float8 LANGUAGE sql
AS $$ SELECT date_part('epoch', clock_timestamp()) $$;

-- The time, version and state for each owner in a JSON list.
CREATE FUNCTION {prefix}read(owners jsonb)
RETURNS TABLE (told float8, current_version bytea, current_state bytea) {plpgsql} AS $$
BEGIN
    RETURN QUERY SELECT {prefix}clock(), m.version, m.state
    FROM jsonb_array_elements_text(owners) AS wanted LEFT JOIN LATERAL (
        SELECT * FROM {schema}.records WHERE owner = decode(wanted, 'base64') LIMIT 1
    ) m ON true;
END $$;

-- Likewise for one owner, or no row if another has the lock. A killed worker's lock lasts three seconds.
CREATE FUNCTION {prefix}lock(who bytea, called bytea, token text)
RETURNS TABLE (told float8, current_version bytea, current_state bytea)
{plpgsql} AS $$
DECLARE
    moment float8 := {prefix}clock();
BEGIN
    PERFORM FROM {schema}.records WHERE owner = who AND held_until > moment AND holder <> token;
    IF FOUND THEN RETURN; END IF;
    RETURN QUERY INSERT INTO {schema}.records AS m (owner, name, due, holder, held_until)
    VALUES (who, called, moment + 3, token, moment + 3)
    ON CONFLICT (owner) DO UPDATE SET holder = token, held_until = moment + 3
    WHERE m.held_until <= moment OR m.holder = token
    RETURNING {prefix}clock(), m.version, m.state;
END $$;

-- For each query, the values that were asked for, and then a row with the version. That has the state too
-- if the query's version is stale.
-- The function is stable, so that all of it sees one moment of the database.
CREATE FUNCTION {prefix}fetch(queries jsonb)
RETURNS TABLE (found_value bytea, current_version bytea) STABLE {plpgsql} AS $$
DECLARE
    stored record; one_query jsonb; who bytea; seen bytea; what text; details jsonb;
BEGIN
    FOR place IN 0 .. jsonb_array_length(queries) - 1 LOOP
        one_query := queries->place;
        who := decode(one_query->>0, 'base64');
        seen := decode(one_query->>1, 'base64');
        what := one_query->>2;
        details := one_query->3;
        SELECT version, state INTO stored FROM {schema}.records WHERE owner = who;
        IF coalesce(stored.version, '') <> seen THEN
            RETURN QUERY SELECT stored.state, coalesce(stored.version, '');
            CONTINUE;
        ELSIF what = 'entries' THEN
            RETURN QUERY SELECT entry, NULL::bytea FROM jsonb_array_elements(details) AS wanted, LATERAL (
                SELECT entry FROM {schema}.entries
                WHERE owner = who AND seq BETWEEN (wanted->0)::bigint AND (wanted->1)::bigint
                ORDER BY seq OFFSET 0
            ) AS one;
        ELSIF what = 'status' THEN
            RETURN QUERY SELECT entry, NULL::bytea FROM {schema}.entries
            WHERE owner = who AND status <> -1 AND status <= (details->0)::int
            AND (status, seq) > ((details->0)::int, (details->1)::bigint)
            ORDER BY status, seq LIMIT (details->2)::bigint;
        ELSIF what = 'expiring' THEN
            RETURN QUERY SELECT entry, NULL::bytea FROM {schema}.entries
            WHERE owner = who AND expires <> 'NaN' AND expires <= (details->>0)::float8
            ORDER BY expires, seq LIMIT (details->1)::bigint;
        ELSIF what = 'bodies' THEN
            RETURN QUERY SELECT (SELECT body FROM {schema}.bodies WHERE key = wanted), NULL::bytea
            FROM jsonb_array_elements_text(details) AS wanted;
        ELSE
            RETURN QUERY
            SELECT (SELECT value FROM {schema}.notes WHERE owner = who AND key = decode(wanted, 'base64')),
                NULL::bytea
            FROM jsonb_array_elements_text(details) AS wanted;
        END IF;
        RETURN QUERY SELECT NULL::bytea, seen;
    END LOOP;
END $$;

-- `proposals` is from `backend._plan`, by owner. `new_bodies` has bodies by key, and `packed` has the entries
-- end to end. Gives for each proposal the time, whether it is committed and, if it is not, the current
-- version and state.
CREATE FUNCTION {prefix}commit(proposals jsonb, new_bodies jsonb, packed bytea)
RETURNS TABLE (moment float8, accepted bool, current_version bytea, current_state bytea) {plpgsql} AS $$
DECLARE
    proposal jsonb; change jsonb; note jsonb; who bytea; seen bytea; announcement text; body_change record;
    stored {schema}.records; is_ours bool; is_free bool; taken bigint[];
    keys text[]; gained text[] := '{{}}'; freed text[] := '{{}}';
BEGIN
    FOR place IN 0 .. jsonb_array_length(proposals) - 1 LOOP
        proposal := proposals->place;
        change := proposal->'change';
        who := decode(proposal->>'owner', 'base64');
        seen := decode(proposal->>'version', 'base64');
        IF change IS NULL THEN
            SELECT * INTO stored FROM {schema}.records WHERE owner = who;
        ELSE
            LOOP
                SELECT * INTO stored FROM {schema}.records WHERE owner = who FOR UPDATE;
                EXIT WHEN FOUND OR seen <> '';
                INSERT INTO {schema}.records (owner, name, due)
                VALUES (who, decode(change->>'name', 'base64'), 0) ON CONFLICT DO NOTHING;
            END LOOP;
        END IF;
        moment := {prefix}clock();
        is_ours := coalesce(stored.holder = proposal->>'lock', false);
        is_free := is_ours OR coalesce(stored.held_until, 0) <= moment;
        accepted := coalesce(stored.version, '') = seen AND (is_free OR change IS NULL)
            AND abs(moment - (proposal->'now')::float8) <= (proposal->'tolerance')::float8;
        IF accepted AND change ? 'may_overtake' THEN
            accepted := NOT EXISTS (SELECT FROM {schema}.staged WHERE owner = who);
        ELSIF accepted AND change ? 'taken' THEN
            taken := ARRAY(SELECT jsonb_array_elements(change->'taken')::bigint);
            -- The version does not show that another has moved them, if the record has been forgotten since.
            accepted := cardinality(taken)
                = (SELECT count(*) FROM {schema}.staged WHERE owner = who AND number = ANY (taken));
            WITH gone AS (
                DELETE FROM {schema}.staged WHERE accepted AND owner = who AND number = ANY (taken)
                RETURNING number, sent IS NULL AS is_shared
            ) DELETE FROM {schema}.staged_ranks
            WHERE number = ANY (ARRAY(SELECT number FROM gone WHERE NOT is_shared));
        END IF;

        IF NOT accepted OR change IS NULL THEN
            IF is_ours THEN
                UPDATE {schema}.records SET holder = NULL, held_until = 0
                WHERE owner = who AND holder = stored.holder;
            END IF;
            IF stored.version = '' THEN
                DELETE FROM {schema}.records WHERE owner = who AND version = '' AND held_until <= moment;
            END IF;
        ELSIF NOT change ? 'state' THEN
            DELETE FROM {schema}.records WHERE owner = who;
            DELETE FROM {schema}.notes WHERE owner = who;
            WITH gone AS (DELETE FROM {schema}.entries WHERE owner = who RETURNING body_key)
            SELECT array_agg(body_key) INTO keys FROM gone WHERE body_key IS NOT NULL;
            freed := freed || keys;
        ELSE
            UPDATE {schema}.records SET version = decode(change->>'version', 'base64'),
                state = decode(change->>'state', 'base64'), due = (change->>'due')::float8,
                online = change ? 'online_until',
                online_until = coalesce((change->>'online_until')::float8, 0),
                holder = NULL, held_until = 0, swept_until = 0
            WHERE owner = who;
            IF change ? 'dropped' THEN
                WITH gone AS (
                    DELETE FROM {schema}.entries WHERE ctid = ANY (ARRAY(
                        SELECT address FROM jsonb_array_elements(change->'dropped') AS wanted, LATERAL (
                            SELECT ctid AS address FROM {schema}.entries WHERE owner = who
                            AND seq BETWEEN (wanted->0)::bigint AND (wanted->1)::bigint OFFSET 0
                        ) AS one
                    )) RETURNING body_key
                ) SELECT array_agg(body_key) INTO keys FROM gone WHERE body_key IS NOT NULL;
                freed := freed || keys;
            END IF;
            IF change ? 'entries' THEN
                INSERT INTO {schema}.entries
                SELECT who, first + n - 1, status, expires, body_key,
                    substr(packed, bounds[n] + 1, bounds[n + 1] - bounds[n])
                FROM (
                    SELECT (e->0)::bigint, (e->1)::int, (e->>2)::float8, e->>3, (e->>4)::int[]
                    FROM jsonb_array_elements(change->'entries') AS e OFFSET 0
                ) AS ranges (first, status, expires, body_key, bounds),
                generate_series(1, cardinality(bounds) - 1) AS n;
            END IF;
            IF change ? 'body_keys' THEN
                gained := gained || ARRAY(SELECT jsonb_array_elements_text(change->'body_keys'));
            END IF;
            IF change ? 'notes' THEN
                FOR note IN SELECT jsonb_array_elements(change->'notes') LOOP
                    DELETE FROM {schema}.notes WHERE owner = who AND key = decode(note->>0, 'base64');
                    INSERT INTO {schema}.notes
                    SELECT who, decode(note->>0, 'base64'), decode(note->>1, 'base64')
                    WHERE note->>1 IS NOT NULL;
                END LOOP;
            END IF;
        END IF;

        IF accepted AND proposal ? 'news' THEN
            FOR announcement IN SELECT jsonb_array_elements_text(proposal->'news') LOOP
                INSERT INTO {schema}.news VALUES (pg_current_xact_id(), moment, announcement);
                PERFORM pg_notify('{channels}' || split_part(announcement, ' ', 1), announcement);
            END LOOP;
        END IF;
        current_version := CASE WHEN NOT accepted THEN stored.version END;
        current_state := CASE WHEN NOT accepted THEN stored.state END;
        RETURN NEXT;
    END LOOP;

    IF cardinality(gained) + cardinality(freed) = 0 THEN RETURN; END IF;
    FOR body_change IN
        SELECT key, sum(step) AS step FROM (
            SELECT unnest(gained) COLLATE "C", 1 UNION ALL SELECT unnest(freed), -1
        ) AS steps (key, step) GROUP BY key HAVING sum(step) <> 0 ORDER BY key
    LOOP
        UPDATE {schema}.bodies SET entries = entries + body_change.step WHERE key = body_change.key;
        IF body_change.step < 0 THEN
            DELETE FROM {schema}.bodies WHERE key = body_change.key AND entries <= 0;
        ELSIF NOT FOUND AND new_bodies ? body_change.key THEN
            INSERT INTO {schema}.bodies AS b
            VALUES (body_change.key, body_change.step, decode(new_bodies->>body_change.key, 'base64'))
            ON CONFLICT (key) DO UPDATE SET entries = b.entries + excluded.entries;
        END IF;
    END LOOP;
END $$;

-- Records that are due. Other sweepers are not given them until they change, or for two seconds.
-- It also trims the news. It waits for no lock, so it cannot deadlock.
CREATE FUNCTION {prefix}claim_due(token text, lag float8, most bigint) RETURNS SETOF bytea {plpgsql} AS $$
DECLARE
    moment float8 := {prefix}clock();
BEGIN
    DELETE FROM {schema}.news WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.news WHERE made < moment - {news_kept} LIMIT 50000 FOR UPDATE SKIP LOCKED
    ));
    RETURN QUERY WITH claimed AS (
        UPDATE {schema}.records SET sweeper = token, swept_until = moment + 2 WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM {schema}.records
            WHERE due <= moment - lag AND (swept_until <= moment OR sweeper = token)
            ORDER BY due LIMIT most FOR UPDATE SKIP LOCKED
        )) RETURNING name, due
    ) SELECT name FROM claimed ORDER BY due;
END $$;

-- `running` is a list of requests. It also removes old heartbeats, and waits for no lock to do so.
CREATE FUNCTION {prefix}heartbeat(process text, running jsonb) RETURNS void {plpgsql} AS $$
DECLARE
    moment float8 := {prefix}clock();
BEGIN
    INSERT INTO {schema}.heartbeats VALUES (process, moment, running)
    ON CONFLICT (origin) DO UPDATE SET made = moment, requests = running;
    DELETE FROM {schema}.heartbeats WHERE origin = ANY (ARRAY(
        SELECT origin FROM {schema}.heartbeats WHERE made < moment - {heartbeat_kept} FOR UPDATE SKIP LOCKED
    ));
END $$;

CREATE FUNCTION {prefix}since_heartbeat(process text, request text) RETURNS SETOF float8 LANGUAGE sql AS $$
    SELECT {prefix}clock() - made FROM {schema}.heartbeats WHERE origin = process AND requests ? request
$$;

CREATE FUNCTION {prefix}postpone(who bytea, seconds float8) RETURNS void LANGUAGE sql
AS $$ UPDATE {schema}.records SET due = {prefix}clock() + seconds WHERE owner = who $$;

CREATE FUNCTION {prefix}count_outside(low bytea, high bytea) RETURNS bigint STABLE LANGUAGE sql
AS $$ SELECT count(*) FROM {schema}.records WHERE state IS NOT NULL AND name NOT BETWEEN low AND high $$;

CREATE FUNCTION {prefix}keys(low bytea, high bytea) RETURNS SETOF bytea STABLE LANGUAGE sql
AS $$ SELECT name FROM {schema}.records WHERE state IS NOT NULL AND name BETWEEN low AND high $$;

CREATE FUNCTION {prefix}online() RETURNS SETOF bytea LANGUAGE sql
AS $$ SELECT name FROM {schema}.records WHERE online AND online_until > {prefix}clock() $$;

CREATE FUNCTION {prefix}join(which bytea, who bytea, called bytea) RETURNS void LANGUAGE sql
AS $$ INSERT INTO {schema}.members VALUES (which, who, called) ON CONFLICT DO NOTHING $$;

CREATE FUNCTION {prefix}leave(which bytea, who bytea) RETURNS void LANGUAGE sql
AS $$ DELETE FROM {schema}.members WHERE channel = which AND owner = who $$;

CREATE FUNCTION {prefix}leave_channels(who bytea) RETURNS void LANGUAGE sql
AS $$ DELETE FROM {schema}.members WHERE owner = who $$;

CREATE FUNCTION {prefix}members(which bytea) RETURNS SETOF bytea STABLE LANGUAGE sql
AS $$ SELECT name FROM {schema}.members WHERE channel = which $$;

-- Runs in a caller's transaction. It waits for another that has the same key, as long as the caller allows.
CREATE FUNCTION {prefix}first_time(digest bytea) RETURNS SETOF bool LANGUAGE sql
AS $$ INSERT INTO {schema}.first_times VALUES (digest, now()) ON CONFLICT DO NOTHING RETURNING true $$;

-- Runs in a caller's transaction, and gives its number and that of the savepoint that wrote the rows.
-- `owners` is a list of keys with their names. Several share one copy of what is sent.
CREATE FUNCTION {prefix}stage(owners jsonb, how_many bigint, how_large bigint, packed bytea)
RETURNS TABLE (whole bigint, part bigint) {plpgsql} AS $$
DECLARE
    place bigint := nextval('{schema}.staged_numbers');
BEGIN
    SET CONSTRAINTS {schema}.draw_rank DEFERRED;  -- the caller may have made all constraints immediate
    IF jsonb_array_length(owners) > 1 THEN
        INSERT INTO {schema}.staged_for_many VALUES (place, packed);
        packed := NULL;
    END IF;
    RETURN QUERY WITH added AS (
        INSERT INTO {schema}.staged
        SELECT decode(one->>0, 'base64'), place, decode(one->>1, 'base64'), {prefix}clock(),
            how_many, how_large, packed
        FROM jsonb_array_elements(owners) AS one RETURNING xmin AS writer
    ) SELECT pg_current_xact_id()::text::bigint, writer::text::bigint FROM added LIMIT 1;
END $$;

-- Like `read`, with the count and size of each owner's staged messages. It is one query, so a message that is
-- being moved counts once.
CREATE FUNCTION {prefix}read_with_staged(owners jsonb)
RETURNS TABLE (told float8, current_version bytea, current_state bytea, how_many bigint, how_large bigint)
{plpgsql} AS $$
BEGIN
    RETURN QUERY SELECT {prefix}clock(), m.version, m.state, total.*
    FROM jsonb_array_elements_text(owners) AS wanted LEFT JOIN LATERAL (
        SELECT * FROM {schema}.records WHERE owner = decode(wanted, 'base64') LIMIT 1
    ) m ON true, LATERAL (
        SELECT coalesce(sum(messages), 0)::bigint, coalesce(sum(size), 0)::bigint FROM {schema}.staged
        WHERE owner = decode(wanted, 'base64')
    ) total;
END $$;

-- A row has no rank if it was staged in format 1, or with triggers off. Its number is from the same sequence.
CREATE FUNCTION {prefix}staged_of(who bytea)
RETURNS TABLE (place bigint, moment float8, packed bytea) {plpgsql} AS $$
BEGIN
    RETURN QUERY SELECT number, made,
        coalesce(sent, (SELECT many.sent FROM {schema}.staged_for_many many WHERE many.number = s.number))
    FROM {schema}.staged s WHERE owner = who
    ORDER BY coalesce((SELECT rank FROM {schema}.staged_ranks r WHERE r.number = s.number), number);
END $$;

CREATE FUNCTION {prefix}staged_keys(most bigint) RETURNS SETOF bytea {plpgsql} AS $$
BEGIN
    RETURN QUERY SELECT DISTINCT ON (owner) name FROM {schema}.staged ORDER BY owner LIMIT most;
END $$;

-- Removes old records of `first_time`, and what was staged for many once all have it. It waits for no lock.
CREATE FUNCTION {prefix}prune(kept float8) RETURNS void {plpgsql} AS $$
BEGIN
    DELETE FROM {schema}.first_times WHERE key = ANY (ARRAY(
        SELECT key FROM {schema}.first_times WHERE at < now() - make_interval(secs => kept)
        LIMIT 50000 FOR UPDATE SKIP LOCKED
    ));
    WITH gone AS (
        DELETE FROM {schema}.staged_for_many WHERE number = ANY (ARRAY(
            SELECT number FROM {schema}.staged_for_many many
            WHERE NOT EXISTS (SELECT FROM {schema}.staged s WHERE s.number = many.number AND s.sent IS NULL)
            ORDER BY number LIMIT 50000 FOR UPDATE SKIP LOCKED
        )) RETURNING number
    ) DELETE FROM {schema}.staged_ranks WHERE number = ANY (ARRAY(SELECT number FROM gone));
END $$;

-- The announcements committed since a snapshot, and in a last row the snapshot to ask with next time.
-- Numbers would not do, since they become visible out of order.
CREATE FUNCTION {prefix}news_since(earlier pg_snapshot) RETURNS SETOF text STABLE {plpgsql} AS $$
BEGIN
    RETURN QUERY SELECT payload FROM {schema}.news WHERE writer >= pg_snapshot_xmax(earlier)
    UNION ALL SELECT payload FROM {schema}.news WHERE writer = ANY (ARRAY(SELECT pg_snapshot_xip(earlier)));
    RETURN NEXT pg_current_snapshot()::text;
END $$;
"""
