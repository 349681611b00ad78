#!/usr/bin/env bash
# Runs a command with a throwaway PostgreSQL server, whose URL is in QUANTLAB_TEST_POSTGRES:
#
#     scripts/with_postgres.sh make test
set -euo pipefail

if (($# == 0)); then
    echo "usage: $0 COMMAND [ARGUMENT...]" >&2
    exit 2
fi

# Debian keeps the server's programs off the PATH.
for bin in /usr/lib/postgresql/*/bin; do PATH=$PATH:$bin; done
if ! initdb=$(command -v initdb); then
    echo "error: initdb was not found; install PostgreSQL's server." >&2
    exit 2
fi
pg_ctl=$(dirname "$initdb")/pg_ctl

# Not under TMPDIR, which the user postgres may be unable to enter.
folder=$(mktemp -d /tmp/quantlab-postgres.XXXXXX)

# PostgreSQL refuses to run as root.
as_owner() {
    if ((EUID == 0)); then (cd "$folder" && runuser -u postgres -- "$@"); else "$@"; fi
}

stop() {
    if [[ -e $folder/data/postmaster.pid ]]; then
        as_owner "$pg_ctl" stop --silent --pgdata "$folder/data" --mode immediate || true
    fi
    rm -rf "$folder"
}
trap stop EXIT

password=$(python3 -c 'import secrets; print(secrets.token_hex(12))')
port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
echo "$password" >"$folder/password"
if ((EUID == 0)); then chown -R postgres "$folder"; fi

as_owner "$initdb" --pgdata "$folder/data" --username quantlab --pwfile "$folder/password" \
    --auth scram-sha-256 --encoding UTF8 --no-locale --no-sync >/dev/null
if ! as_owner "$pg_ctl" start --silent --wait --pgdata "$folder/data" --log "$folder/log" \
    --options "-h 127.0.0.1 -p $port -c unix_socket_directories='' -c fsync=off"; then
    cat "$folder/log" >&2
    exit 1
fi

QUANTLAB_TEST_POSTGRES=postgresql://quantlab:$password@127.0.0.1:$port/postgres "$@"
