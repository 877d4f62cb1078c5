# Gives an init script the shell that it would have in the official postgres image.
#   bash -c "$(this file)" SCRIPT STATE source FILE     sources FILE
#   bash -c "$(this file)" SCRIPT STATE PROGRAM ARG...  runs a program
# That image sources all scripts in one shell. Here each has its own, so that an `exit` cannot skip the later ones, and
# the file STATE carries variables, functions and the working directory from one to the next.
set -Eeo pipefail

docker_process_sql() {
    command psql --no-psqlrc --no-password --set=ON_ERROR_STOP=1 --username="$POSTGRES_USER" \
        ${POSTGRES_DB:+"--dbname=$POSTGRES_DB"} "$@"
}

docker_process_init_files() {
    local _pgpod_file
    for _pgpod_file; do
        case $_pgpod_file in
            *.sh) if [[ -x $_pgpod_file ]]; then "$_pgpod_file"; else source "$_pgpod_file"; fi ;;
            *.sql) docker_process_sql --file="$_pgpod_file" ;;
            *.sql.gz) gzip -dc "$_pgpod_file" | docker_process_sql ;;
            *.sql.xz) xz -dc "$_pgpod_file" | docker_process_sql ;;
            *.sql.zst) zstd -dc "$_pgpod_file" | docker_process_sql ;;
            *) echo "ignoring $_pgpod_file" ;;
        esac
    done
}

docker_temp_server_start() {
    if [[ ${1:-} == postgres ]]; then shift; fi
    pg_ctl --wait --pgdata="$PGDATA" --options="${*@Q}" start
}

docker_temp_server_stop() {
    pg_ctl --wait --pgdata="$PGDATA" --mode=fast stop
}

# file_env NAME [DEFAULT] exports NAME, from itself or else from the file that NAME_FILE names.
file_env() {
    local _pgpod_twin=$1_FILE
    if [[ -z ${!_pgpod_twin:-} ]]; then
        export "$1=${!1:-${2:-}}"
    elif [[ -z ${!1:-} ]]; then
        printf -v "$1" %s "$(<"${!_pgpod_twin}")"
        [[ -r ${!_pgpod_twin} ]] || exit 1
        export "$1"
        unset "$_pgpod_twin"
    else
        echo "both $1 and $_pgpod_twin are set; keep one" >&2
        exit 1
    fi
}

_pgpod_save() {
    local IFS=$'\n' _pgpod_name
    for _pgpod_name in $(compgen -v); do
        case $_pgpod_name in
            _ | _pgpod_* | BASH* | FUNCNAME | IFS | PIPESTATUS | SHELLOPTS | SHLVL) ;;
            *) [[ $_pgpod_shells_own == *" $_pgpod_name "* ]] || declare -p "$_pgpod_name" ;;
        esac
    done
    declare -f
    printf 'cd %q || true\n' "$PWD"
}

_pgpod_shells_own=" "
for _pgpod_name in $(compgen -v); do
    [[ ${!_pgpod_name@a} == *x* ]] || _pgpod_shells_own+="$_pgpod_name "
done
psql=(docker_process_sql)
_pgpod_state=$1
shift
if [[ -e $_pgpod_state ]]; then source "$_pgpod_state"; fi
if [[ $1 != source ]]; then exec "$@"; fi

_pgpod_script=$2
set --
source "$_pgpod_script"
set +x
_pgpod_save >"$_pgpod_state"
