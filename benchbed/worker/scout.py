"""The questions that are put to a worker which is then thrown away."""

from pathlib import Path

from benchbed import backends
from benchbed.sandbox.entry import find_means
from benchbed.sandbox.policy import Means
from benchbed.spec.protocol import Job, Preamble, ScriptTrial, SubjectCode, SubjectFile, Survey
from benchbed.subjects.base import Phases
from benchbed.subjects.step.loading import load_subjects, read_preamble, read_subject_file
from benchbed.worker.origin import read_origin
from benchbed.worker.peak import measure_peak


class Scout:
    def __init__(self, phases: Phases) -> None:
        self._phase = phases

    def survey(self, adapter: str, code: SubjectCode | None) -> Survey:
        with self._phase("compiling"):
            backend = backends.load(adapter)
            if code:
                load_subjects(code, adapter)  # so that its files count in the digest
            why = getattr(backend, "why_no_gpu", None)
            devices = backend.devices()
            origin = read_origin(adapter, code)
            return Survey(devices=devices, why_no_gpu=why and why(), origin=origin)

    def read_preamble(self, adapter: str, code: SubjectCode) -> Preamble:
        with self._phase("compiling"):
            return read_preamble(code, adapter)

    def find_subjects(self, adapter: str, code: SubjectCode) -> SubjectFile:
        with self._phase("compiling"):
            return read_subject_file(code, adapter)

    def find_means(self, own_folder: str, tries_namespaces: bool) -> Means:
        with self._phase("compiling"):
            return find_means(Path(own_folder), tries_namespaces)

    def try_script(
        self, command: list[str], keras_backend: str | None, until_first_step: bool
    ) -> ScriptTrial:
        from benchbed.subjects.script.trial import try_script

        with self._phase("starting"):
            return try_script(command, keras_backend, until_first_step, self._phase)

    def measure_peak(self, job: Job, precisions: list[str]) -> float | None:
        with self._phase("compiling"):
            return measure_peak(job, precisions)
