"""Runs the retraining workflow's own steps, as read from its YAML, the way a runner would."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

from servers import kill_tree, wait_until


class Job:
    """One job on the default branch, in a fresh clone. `cache` stands for GitHub's."""

    def __init__(self, root, secrets, cache, promotes=True):
        self.root, self.secrets, self.cache, self.promotes = root, secrets, cache, promotes
        self.jobs = YAML(typ="safe").load(root / ".github/workflows/retrain.yml")["jobs"]
        self.summary, self.output, self.status = root.with_suffix(".md"), "", 0

    def _value(self, text):
        expression = re.fullmatch(r"\$\{\{ (.*) \}\}", text)[1]
        known = {f"secrets.{name}": at for name, at in self.secrets.items()}
        known["env.PROMOTES != 'true' && 'yes' || ''"] = "" if self.promotes else "yes"
        assert expression in known or expression.startswith(("secrets.", "vars.", "inputs."))
        return known.get(expression, "")

    def _copy_cache(self, step):
        for name in step["with"]["path"].split():
            ends = [self.root / name, self.cache / name]
            source, target = ends if "save" in step["uses"] else reversed(ends)
            if source.is_dir():
                shutil.copytree(source, target, dirs_exist_ok=True)

    def shell(self, step, environment, time_out=None):
        environment = (
            os.environ | {"CI": "true", "GITHUB_STEP_SUMMARY": str(self.summary)} | environment
        )
        with tempfile.TemporaryFile("w+") as log:
            command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
            process = subprocess.Popen(
                command,
                cwd=self.root,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                if time_out and "timeout-minutes" in step:
                    wait_until(time_out)
                    os.killpg(process.pid, signal.SIGTERM)
                self.status = self.status or process.wait()
            finally:
                kill_tree(process)
            log.seek(0)
            self.output += log.read()

    def run(self, installs=False, time_out=None, **changed):
        """`time_out` says when the step that has a time limit reaches it."""
        for step in self.jobs["retrain"]["steps"]:
            condition = step.get("if", "")
            if self.status and not re.search(r"always\(\)|!cancelled\(\)", condition):
                continue
            if (file := re.search(r"hashFiles\('(.*?)'", condition)) and not (
                self.root / file[1]
            ).exists():
                continue
            if step.get("uses", "").startswith("actions/cache/"):
                self._copy_cache(step)
            elif "pip install" in step.get("run", ""):
                # With no index, pip succeeds only if this environment meets every pin.
                offline = {"PIP_NO_INDEX": "1", "PIP_DRY_RUN": "1", "PIP_NO_BUILD_ISOLATION": "0"}
                if installs:
                    self.shell(step, offline | {"PIP_DISABLE_PIP_VERSION_CHECK": "1"})
            elif "run" in step:
                own = {name: self._value(text) for name, text in step.get("env", {}).items()}
                self.shell(step, own | changed, time_out)
        return self

    def propose(self):
        """The second job's last step, with a `gh` that writes down what it is asked."""
        (tools := Path(tempfile.mkdtemp(dir=self.root.parent))).joinpath("gh").write_text(
            f'#!/bin/sh\necho "$@" >> {tools}/asked\n'
        )
        (tools / "gh").chmod(0o755)
        step = self.jobs["propose"]["steps"][-1]
        self.shell(step, {"PATH": f"{tools}:{os.environ['PATH']}", "BRANCH": step["env"]["BRANCH"]})
        return (tools / "asked").read_text()
