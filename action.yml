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
    description: The commit or branch to compare with. By default it follows from the event.
    default: ""
  args:
    description: More flags for `benchbed gate`. Quotes group words, and nothing is expanded.
    default: --threads 1
  python:
    description: The interpreter that has your own dependencies.
    default: python

runs:
  using: composite
  steps:
    # Inputs reach Python as variables, never as part of a script, so they stay text.
    - name: Install benchbed
      shell: bash
      env:
        BENCHBED_PYTHON: ${{ inputs.python }}
      run: '"$BENCHBED_PYTHON" -P "$GITHUB_ACTION_PATH/benchbed/regression/action_install.py"'
    - name: Fetch the base and run the gate
      shell: bash
      env:
        BENCHBED_PYTHON: ${{ inputs.python }}
        BENCHBED_FILE: ${{ inputs.file }}
        BENCHBED_COMMAND: ${{ inputs.command }}
        BENCHBED_BASE: ${{ inputs.base }}
        BENCHBED_ARGS: ${{ inputs.args }}
      run: '"$BENCHBED_PYTHON" -m benchbed.regression.action'
