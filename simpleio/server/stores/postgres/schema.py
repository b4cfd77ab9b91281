"""The PostgreSQL store's tables, and how a schema is made or brought to the current format.

A new schema and an old one take the same path, in one transaction: the steps that its tables lack, and then
all the functions anew. Workers reach the tables only through those functions, whose names begin with the
format's number. So once a migration has dropped them, every statement of an older worker fails.

PostgreSQL's text cannot hold NUL, and its indexes cannot hold long values. So names are bytes, and rows are
found by `indexable` a name.
"""

import hashlib
import zlib

from ...._system.access import needs_migrating
from ....errors import StoreError
from ..contract import HEARTBEAT_KEPT_S
from .connections import PostgresConnection, Rows, RunStatement
from .functions import FUNCTIONS, PLPGSQL

LONGEST_KEY = 200  # bytes
NEWS_KEPT_S = 60
MIGRATION_PATIENCE_S = 600.0  # an index on a large table takes longer than a statement usually may

# A record without a state only carries a lock, which is taken after repeated conflicts.
_FORMAT_1 = """
CREATE TABLE {schema}.simpleio_format (version int NOT NULL);
INSERT INTO {schema}.simpleio_format VALUES (1);
CREATE TABLE {schema}.mailboxes (
    owner bytea PRIMARY KEY, name bytea NOT NULL, version bytea NOT NULL DEFAULT '', state bytea,
    due float8 NOT NULL, online bool NOT NULL DEFAULT false, online_until float8 NOT NULL DEFAULT 0,
    holder text, held_until float8 NOT NULL DEFAULT 0, sweeper text, swept_until float8 NOT NULL DEFAULT 0
) WITH (fillfactor = 50);
CREATE INDEX ON {schema}.mailboxes (due);
CREATE INDEX ON {schema}.mailboxes (online) WHERE online;
CREATE TABLE {schema}.entries (
    owner bytea, seq bigint, status int NOT NULL, expires float8 NOT NULL, body_key text,
    entry bytea NOT NULL, PRIMARY KEY (owner, seq)
);
-- These conditions are always true. Only a query that repeats one can use its index, so a search by number
-- cannot pick either and walk through the whole record.
CREATE INDEX ON {schema}.entries (owner, status, seq) WHERE status <> -1;
CREATE INDEX ON {schema}.entries (owner, expires, seq) WHERE expires <> 'NaN';
CREATE TABLE {schema}.bodies (key text COLLATE "C" PRIMARY KEY, entries bigint NOT NULL, body bytea NOT NULL);
CREATE TABLE {schema}.notes (owner bytea, key bytea, value bytea NOT NULL, PRIMARY KEY (owner, key));
CREATE TABLE {schema}.memberships (
    channel bytea, owner bytea, name bytea NOT NULL, PRIMARY KEY (channel, owner)
);
CREATE TABLE {schema}.news (writer xid8 NOT NULL, made float8 NOT NULL, payload text NOT NULL);
CREATE INDEX ON {schema}.news (writer);
CREATE INDEX ON {schema}.news (made);
CREATE SEQUENCE {schema}.staged_numbers;
CREATE TABLE {schema}.staged (
    owner bytea, number bigint, name bytea NOT NULL, made float8 NOT NULL, messages bigint NOT NULL,
    size bigint NOT NULL, sent bytea, PRIMARY KEY (owner, number)
);
CREATE INDEX ON {schema}.staged (number) WHERE sent IS NULL;
CREATE TABLE {schema}.staged_for_many (number bigint PRIMARY KEY, sent bytea NOT NULL);
CREATE TABLE {schema}.handled (key bytea PRIMARY KEY, at timestamptz NOT NULL);
CREATE INDEX ON {schema}.handled (at);
"""

# Workers of format 1 write to two tables without a function, so those get new names.
# Where a publication covers a table, no row can be changed or deleted without a key or a replica identity.
# The triggers give each staged call its rank: see `staging`. Their function has no number, so it stays with
# them through a migration. It runs as its owner, so that callers need no right to `staged_ranks`.
# The new tables get the grants of `records`, for workers with another account than the one that migrates.
_FORMAT_2 = """
ALTER TABLE {schema}.mailboxes RENAME TO records;
ALTER TABLE {schema}.handled RENAME TO first_times;
ALTER TABLE {schema}.memberships RENAME TO members;
CREATE INDEX ON {schema}.members (owner);
ALTER TABLE {schema}.news REPLICA IDENTITY FULL;
ALTER TABLE {schema}.simpleio_format REPLICA IDENTITY FULL;
CREATE TABLE {schema}.heartbeats (origin text PRIMARY KEY, made float8 NOT NULL, requests jsonb NOT NULL);
CREATE TABLE {schema}.staged_ranks (number bigint PRIMARY KEY, rank bigint NOT NULL);
CREATE FUNCTION {schema}.draw_rank() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO {schema}.staged_ranks VALUES (NEW.number, nextval('{schema}.staged_numbers'));
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER draw_rank AFTER INSERT ON {schema}.staged INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.sent IS NOT NULL) EXECUTE FUNCTION {schema}.draw_rank();
CREATE CONSTRAINT TRIGGER draw_rank AFTER INSERT ON {schema}.staged_for_many INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION {schema}.draw_rank();
REVOKE ALL ON FUNCTION {schema}.draw_rank() FROM PUBLIC;
DECLARE granted record; BEGIN
    FOR granted IN SELECT privilege_type, grantee FROM pg_catalog.pg_class,
    aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = '{schema}.records'::regclass LOOP
        EXECUTE concat('GRANT ', granted.privilege_type, ' ON {schema}.heartbeats, {schema}.staged_ranks TO ',
            CASE granted.grantee WHEN 0 THEN 'PUBLIC' ELSE granted.grantee::regrole::text END);
    END LOOP;
END;
"""

#: Each makes its format's tables from those of the one before. A step that has been released never changes.
_STEPS = [_FORMAT_1, _FORMAT_2]
VERSION = len(_STEPS)

# The functions of format 1 have no number. Any that an operator has added are left alone.
_OUR_FUNCTIONS = """SELECT p.oid::regprocedure::text FROM pg_catalog.pg_proc p
JOIN pg_catalog.pg_namespace n ON pronamespace = n.oid WHERE nspname = $1 AND (proname ~ '^v[0-9]+_'
OR proname IN ('clock', 'read', 'lock', 'fetch', 'commit', 'claim_due', 'stage', 'staged_totals', 'staged_of',
'staged_users', 'prune', 'news_since'))"""

# Others queue behind a migration's locks, so it neither waits long for one nor keeps them if it is paused.
_MIGRATION_LIMITS = """SELECT set_config('lock_timeout', '4s', true),
set_config('statement_timeout', '0', true), set_config('idle_in_transaction_session_timeout', '10s', true)"""

# One row for each relation in a schema, one with NULL if it is empty, and none if there is no such schema.
_RELATIONS = """SELECT relname::text FROM pg_catalog.pg_namespace n
LEFT JOIN pg_catalog.pg_class ON relnamespace = n.oid WHERE nspname = $1"""


def indexable(name: str) -> bytes:
    """A long name gives its digest, after a byte that no UTF-8 has."""
    data = name.encode()
    return data if len(data) <= LONGEST_KEY else b"\xff" + hashlib.sha256(data).digest()


class Schema:
    """``name`` has only letters, digits and underscores. In a format string, this gives it quoted."""

    def __init__(self, name: str, may_migrate: bool = True) -> None:
        self.name = name
        self._may_migrate = may_migrate
        self._number = zlib.crc32(name.encode())
        self.channels = f"simpleio_{self._number}_"  # for NOTIFY, with an origin after it
        self.prefix = f"{self}.v{VERSION}_"  # of its functions

    def __str__(self) -> str:
        return f'"{self.name}"'

    def call(self, run: RunStatement, function: str, /, *values: object) -> Rows:
        places = ", ".join([f"${number}" for number in range(1, len(values) + 1)])
        return run(f"SELECT * FROM {self.prefix}{function}({places})", *values)

    def prepare(self, connection: PostgresConnection) -> None:
        """Make or migrate the tables, or refuse them. The caller closes the connection if this raises."""
        run = connection.run
        if (found := self._format(run)) == VERSION:
            return
        if not self._may_migrate:
            if found:
                raise StoreError(f"cannot use PostgreSQL's schema {self}: {needs_migrating('store')}", "down")
            raise StoreError(f"there is no simpleio store in PostgreSQL's schema {self}", "down")
        run("BEGIN ISOLATION LEVEL READ COMMITTED")
        run("SELECT FROM pg_advisory_xact_lock($1, $2)", 0x53494F53, self._number >> 1)
        if (found := self._format(run)) < VERSION:
            run(_MIGRATION_LIMITS)
            run(f"DO $script$ BEGIN {self._script(run, found)} END $script$", patience=MIGRATION_PATIENCE_S)
        run("COMMIT")

    def _format(self, run: RunStatement) -> int:
        """0 if there are no tables. Raises if they are not ours to read."""
        relations = [name for (name,) in run(_RELATIONS, self.name)]
        if not any(relations):
            return 0
        if "simpleio_format" not in relations:
            raise StoreError(
                f"PostgreSQL's schema {self} has tables that are not simpleio's: "
                "choose another with ?schema= in the store's URL",
                "down",
            )
        [(found,)] = run(f"SELECT max(version)::bigint FROM {self}.simpleio_format")
        if found not in range(1, VERSION + 1):
            raise StoreError(
                f"PostgreSQL's schema {self} has the format {found}; this simpleio reads {VERSION}", "down"
            )
        return int(found)

    def _script(self, run: RunStatement, found: int) -> str:
        if found:
            first = [f"DROP FUNCTION {each};" for (each,) in run(_OUR_FUNCTIONS, self.name)]
        else:  # IF NOT EXISTS would need the right to create schemas even so
            first = [] if run(_RELATIONS, self.name) else [f"CREATE SCHEMA {self};"]
        rest = "".join([*_STEPS[found:], FUNCTIONS]).format(
            schema=self,
            prefix=self.prefix,
            plpgsql=PLPGSQL,
            channels=self.channels,
            news_kept=NEWS_KEPT_S,
            heartbeat_kept=HEARTBEAT_KEPT_S,
        )
        return "\n".join([*first, rest, f"UPDATE {self}.simpleio_format SET version = {VERSION};"])
