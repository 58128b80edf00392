# Retrains, compares with the champion, and proposes the new dvc.lock as a pull request.
#
# Optional secrets: MLFLOW_TRACKING_URI (with _USERNAME and _PASSWORD, or _TOKEN) for a lasting
# registry, and AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for an S3 remote.
# Optional variable: FITGAP_RUNNER, the label of a runner, such as one with a GPU.
name: Retrain

on:
  # The proposed pull request changes only dvc.lock and reports/, so it starts no run.
  push:
    branches: [main, master]
    paths-ignore: [dvc.lock, "reports/**", "docs/**", "**.md"]
  pull_request:
    paths-ignore: [dvc.lock, "reports/**", "docs/**", "**.md"]
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
    inputs:
      new_classes:
        description: The classes have changed, so judge the model as a first champion
        type: boolean
        default: false

permissions:
  contents: read

# Only the default branch promotes, and its runs wait for each other.
concurrency:
  group: retrain-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # A scheduled run has no repository in its event, and always runs on the default branch.
  PROMOTES: >-
    ${{ github.event_name == 'schedule'
    || github.ref == format('refs/heads/{0}', github.event.repository.default_branch) }}

jobs:
  retrain:
    # A fork's code never runs on your own runner, and GitHub gives it no secrets.
    runs-on: ${{ !github.event.pull_request.head.repo.fork && vars.FITGAP_RUNNER || 'ubuntu-latest' }}
    outputs:
      promotes: ${{ env.PROMOTES }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install -r requirements.txt
      - name: Pull, reproduce, gate and push
        run: >-
          fitgap retrain
          ${{ env.PROMOTES != 'true' && '--dry-run' || '' }}
          ${{ inputs.new_classes && '--new-classes' || '' }}
        env:
          MLFLOW_TRACKING_URI: ${{ secrets.MLFLOW_TRACKING_URI }}
          MLFLOW_TRACKING_USERNAME: ${{ secrets.MLFLOW_TRACKING_USERNAME }}
          MLFLOW_TRACKING_PASSWORD: ${{ secrets.MLFLOW_TRACKING_PASSWORD }}
          MLFLOW_TRACKING_TOKEN: ${{ secrets.MLFLOW_TRACKING_TOKEN }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
      - name: Publish the summary
        if: ${{ !cancelled() && hashFiles('gate/summary.md') != '' }}
        run: cat gate/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Publish the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: report
          overwrite: true
          path: |
            dvc.lock
            gate/
            reports/

  propose:
    needs: retrain
    if: needs.retrain.outputs.promotes == 'true'
    # The only job that can write runs none of the project's code.
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v6
      - run: rm -rf reports
      - uses: actions/download-artifact@v7
        with:
          name: report
      - name: Open or update the pull request
        env:
          GH_TOKEN: ${{ github.token }}
          BRANCH: fitgap/retrained
        run: |
          git add --all dvc.lock reports
          if git diff --cached --quiet; then exit 0; fi
          git -c user.name='github-actions[bot]' \
            -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit --message 'Record the retrained results'
          git push --force origin "HEAD:refs/heads/$BRANCH"
          open=$(gh pr list --head "$BRANCH" --json number --jq '.[0].number // empty')
          if [ -n "$open" ]; then
            gh pr edit "$open" --body-file gate/summary.md
          else
            gh pr create --head "$BRANCH" --title 'Record the retrained results' \
              --body-file gate/summary.md
          fi
