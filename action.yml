name: benchbed gate
description: Fail a pull request that makes your training step slower, hungrier or wrong.

inputs:
  file:
    description: Your subjects (bench.py or bench.py:train), or a sweep file.
    default: bench.py
  command:
    description: A training script to gate in place of the file, such as `python train.py`.
    default: ""
  base:
    description: The commit or branch to compare with.
    default: ${{ github.event.pull_request.base.sha || github.event.before }}
  args:
    description: More flags for `benchbed gate`. Quotes group words, and nothing is expanded.
    default: --threads 1
  python:
    description: The interpreter that has your own dependencies.
    default: python

runs:
  using: composite
  steps:
    # Inputs reach the shell as variables, never as part of the script, so they stay text.
    - name: Install benchbed
      shell: bash
      env:
        BENCHBED_PYTHON: ${{ inputs.python }}
      run: '"$BENCHBED_PYTHON" -m pip install --quiet "$GITHUB_ACTION_PATH"'
    - name: Fetch the base and run the gate
      shell: bash
      env:
        BENCHBED_PYTHON: ${{ inputs.python }}
        BENCHBED_FILE: ${{ inputs.file }}
        BENCHBED_COMMAND: ${{ inputs.command }}
        BENCHBED_BASE: ${{ inputs.base }}
        BENCHBED_ARGS: ${{ inputs.args }}
      run: |
        if [ -z "$BENCHBED_BASE" ]; then
          echo "error: this event has no base commit: give the input base" >&2
          exit 2
        fi
        if ! base=$(git rev-parse --quiet --verify --end-of-options "$BENCHBED_BASE^{commit}"); then
          git fetch --quiet --no-tags --depth=1 --end-of-options origin "$BENCHBED_BASE"
          base=$(git rev-parse FETCH_HEAD)
        fi
        printf '%s' "$BENCHBED_ARGS" | xargs -r printf '%s\0' >"$RUNNER_TEMP/benchbed-args"
        mapfile -d '' args <"$RUNNER_TEMP/benchbed-args"
        # benchbed splits a command that it gets as one word.
        subject=${BENCHBED_COMMAND:-$BENCHBED_FILE}
        "$BENCHBED_PYTHON" -m benchbed gate --base "$base" "${args[@]}" -- ${subject:+"$subject"}
