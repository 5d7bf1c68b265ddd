#!/usr/bin/env bash
# Installs the last commit as a user would, from a wheel and from a git URL. With each, outside the checkout,
# it runs the first release's examples unchanged, and resumes a run that the release has stored.
set -euo pipefail
RELEASE=7ae5578
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

try_install() {
    local folder=$scratch/$1 source=$2
    "${PYTHON:-python3}" -m venv "$folder/venv"
    local bin=$folder/venv/bin
    "$bin/pip" install --quiet "${TORCH:-torch}" "$source"
    git -C "$checkout" archive "$RELEASE" examples | tar -x -C "$folder"
    cd "$folder"
    for example in examples/*.py; do
        timeout 600 "$bin/python" "$example" >example.log 2>&1 || { cat example.log; exit 1; }
        echo "$1: $example ran"
    done

    # The stored run ended at step 6, and its newest checkpoint is of step 4.
    cp -r "$checkout/tests/data/run-$RELEASE" stored
    cd stored
    STEPS=8 timeout 600 "$bin/otptorch" run --run-dir run spec.py
    grep '"checkpoint_restored"' run/events.jsonl | grep --quiet '"step": *4,'
    test -d saves/step-00000008
    "$bin/otptorch" why run >/dev/null
    "$bin/otptorch" report run
    echo "$1: the stored run resumed"
}

"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir "$scratch" "git+file://$checkout"
try_install wheel "$scratch"/otptorch-*.whl
try_install git "git+file://$checkout"
