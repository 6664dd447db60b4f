#!/usr/bin/env bash
# Install the project outside the checkout, from a wheel and from a git URL, and run the demo with each.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$checkout/.venv/bin/python" -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log; exit 1; }
wheel=$(echo dist/*.whl)
# Older pips take no URL without a host.
for source in "${wheel}[demo]" "glmlaunch[demo] @ git+file://localhost$checkout"; do
  "$checkout/.venv/bin/python" -m venv --clear venv
  venv/bin/pip install --quiet "$source"
  venv/bin/glmlaunch demo >demo.log 2>&1 || { cat demo.log; exit 1; }
  grep 'Its answer' demo.log
  rm -rf home
  venv/bin/glmlaunch init --from glm-4.7 --home home
  venv/bin/glmlaunch rungs --home home | grep '131072/93/q5_1+mtp .* reported'
done
