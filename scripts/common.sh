# Functions for scripts/test and .ci/run, which source this file from the repository's root.
# shellcheck shell=bash

background_jobs=()
current_phase=

# The outermost script owns the table of times, and prints it on exit.
if [ -z "${PHASE_TIMES:-}" ]; then
    PHASE_TIMES=$(mktemp)
    export PHASE_TIMES
    owns_phase_times=1
fi

record_time() {
    printf '%3d:%02d  %s\n' $(($1 / 60)) $(($1 % 60)) "$2" | tee --append "$PHASE_TIMES"
}

# phase NAME COMMAND...
phase() {
    local start=$SECONDS
    current_phase=$1
    echo "== $1"
    "${@:2}"
    record_time $((SECONDS - start)) "$1"
    current_phase=
}

# background NAME COMMAND...
# The command runs at the lowest priority, in the time that the foreground leaves idle.
background() {
    local log
    log=$(mktemp)
    # Job control gives the job a process group, by which on_exit stops all of it.
    set -m
    (
        set +m
        renice --priority 19 --pid "$BASHPID" >/dev/null
        start=$SECONDS
        "${@:2}"
        record_time $((SECONDS - start)) "(in the background) $1"
    ) </dev/null >"$log" 2>&1 &
    set +m
    background_jobs+=("$! $log $1")
}

# Prints the output of each background job as it ends, and fails if the job failed.
wait_for_background() {
    local pid log name status
    while [ ${#background_jobs[@]} -gt 0 ]; do
        read -r pid log name <<<"${background_jobs[0]}"
        status=0
        wait "$pid" || status=$?
        background_jobs=("${background_jobs[@]:1}")
        cat "$log"
        rm "$log"
        if [ "$status" != 0 ]; then
            current_phase=$name
            exit "$status"
        fi
    done
}

on_exit() {
    local status=$? job pid log
    for job in "${background_jobs[@]}"; do
        read -r pid log _ <<<"$job"
        kill -- "-$pid" 2>/dev/null || true
        rm "$log"
    done
    if [ "$status" != 0 ] && [ -n "$current_phase" ]; then
        echo " FAILED  $current_phase" >>"$PHASE_TIMES"
    fi
    if [ -n "${owns_phase_times:-}" ]; then
        echo "== summary"
        cat "$PHASE_TIMES"
        record_time "$SECONDS" "in all"
        rm "$PHASE_TIMES"
    fi
}
trap on_exit EXIT

# Two workers. Tests with the mark `serial` are left for a run of their own.
PARALLEL=(--numprocesses 2 -m "not serial")

# The names of the packages that `cargo tree` lists with these arguments.
packages() {
    cargo tree --locked --prefix none "$@" | awk 'NF { print $1 }' | sort --unique
}

# cargo_variant NAME COMMAND...
# Runs Cargo in the release build's folder of intermediate files, so that it compiles only the crates whose settings
# differ. The binary goes to target/NAME/release. Cargo before 1.91 shares nothing, and compiles everything again.
cargo_variant() {
    CARGO_BUILD_BUILD_DIR=$PWD/target CARGO_TARGET_DIR=$PWD/target/$1 cargo "${@:2}"
}
