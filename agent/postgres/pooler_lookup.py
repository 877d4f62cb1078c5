"""The role and the function by which PgBouncer looks up a client's password verifier.

The function is in pg_catalog, where no database's owner can replace or shadow it and pg_dump passes over it. It checks
its caller itself, since pg_dump would write out a GRANT on it, which then fails wherever the dump is restored.
"""

from psycopg.sql import SQL, Identifier, Literal

from agent.postgres.session import SqlSession
from agent.wire.pooler import LOOKUP_FUNCTION, POOLER_ROLE

# A member of a superuser role is one SET ROLE away from being a superuser.
_BODY = f"""
begin
  if session_user <> '{POOLER_ROLE}' then
    raise insufficient_privilege using message = 'permission denied: only {POOLER_ROLE} may look up roles';
  end if;
  return query
    select r.rolname::text, case when r.rolvaliduntil < now() then null else r.rolpassword end
    from pg_authid r
    where r.rolname = wanted::name and r.rolcanlogin and not starts_with(r.rolname, 'pgpod_')
      and not exists (select from pg_authid s where s.rolsuper and pg_has_role(r.oid, s.oid, 'member'));
end
"""
_CREATE_FUNCTION = f"""
create or replace function {LOOKUP_FUNCTION}(wanted text) returns table (role_name text, verifier text)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as {{}}
"""
_HAS_FUNCTION = "select from pg_proc where oid = to_regprocedure(%s) and prosrc = %s and prosecdef"
_OPTIONS = "login nosuperuser nocreatedb nocreaterole noreplication nobypassrls"
_ROLE = """
select rolcanlogin and not (rolsuper or rolcreatedb or rolcreaterole or rolreplication or rolbypassrls)
       and rolconnlimit = -1 and coalesce(rolvaliduntil, 'infinity') = 'infinity' as is_right
from pg_roles where rolname = %s
"""
_LACKS_CONNECT = "select datname from pg_database where oid = %s and not has_database_privilege(%s, oid, 'connect')"
# Only template1 among the templates: a session in one makes CREATE DATABASE wait, and new databases then need no visit.
DATABASES = """
select oid::int8, datname, xmin::text as version from pg_database
where datallowconn and datconnlimit <> -2 and (not datistemplate or datname = 'template1')
order by datistemplate desc, oid
"""
ROLE_VERSION = f"select xmin::text from pg_authid where rolname = '{POOLER_ROLE}'"


async def ensure_role(session: SqlSession) -> None:
    found = await session.query(_ROLE, [POOLER_ROLE])
    if not found:
        await session.query(f"create role {POOLER_ROLE} {_OPTIONS}")
    elif not found[0]["is_right"]:
        await session.query(f"alter role {POOLER_ROLE} {_OPTIONS} connection limit -1 valid until 'infinity'")


async def ensure_lookup(session: SqlSession, database_oid: int) -> None:
    """In the session's database. It writes nothing if all is right already."""
    if not await session.query(_HAS_FUNCTION, [f"{LOOKUP_FUNCTION}(text)", _BODY]):
        await session.query(SQL(_CREATE_FUNCTION).format(Literal(_BODY)))
    for row in await session.query(_LACKS_CONNECT, [database_oid, POOLER_ROLE]):
        grant = SQL("grant connect on database {} to {}")
        await session.query(grant.format(Identifier(row["datname"]), Identifier(POOLER_ROLE)))
