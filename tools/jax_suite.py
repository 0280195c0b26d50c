"""Runs files of JAX's own test suite on hlow, and counts what passes of the tests that pass on XLA:CPU.

python tools/jax_suite.py CLONE RESULTS lax linalg ...

CLONE is a clone of JAX at the tag of the installed jax. Outcomes are kept in RESULTS/{xla,hlow}/FILE.xml, as
pytest's JUnit reports, and a test that has one is not run again. So an interrupted run can be resumed.
"""

import argparse
import collections
import faulthandler
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

PLATFORMS = {"xla": "cpu", "hlow": "hlow"}
# JAX's tests draw their cases from these, unless the environment sets them. Use one RESULTS for each setting.
SETTINGS = {"JAX_NUM_GENERATED_CASES": "1", "JAX_SKIP_SLOW_TESTS": "1", "PYTHONHASHSEED": "0"}
PASSED, FAILED, SKIPPED, CRASHED = "passed", "failure", "skipped", "error"  # the last three are JUnit's tags
COLLECTION = "::collection"  # stands for a test while the file is being imported
NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff]")


class Outcome(NamedTuple):
    kind: str
    message: str = ""
    details: str = ""


def read_report(path):
    """The outcomes in a JUnit report, by `Class::test`."""
    outcomes = {}
    for case in ElementTree.parse(path).iter("testcase") if path.exists() else ():
        owner = case.get("classname").rpartition(".")[2]
        owner = "" if owner.endswith("_test") else owner  # a function's "class" is its module
        outcome = Outcome(PASSED)
        for child in case:
            if child.tag in (FAILED, SKIPPED, CRASHED):
                outcome = Outcome(child.tag, child.get("message", ""), child.text or "")
        outcomes[f"{owner}::{case.get('name')}"] = outcome
    return outcomes


def write_report(path, outcomes):
    suite = ElementTree.Element("testsuite", name=path.stem, tests=str(len(outcomes)))
    for test, outcome in outcomes.items():
        owner, _, name = test.partition("::")
        case = ElementTree.SubElement(suite, "testcase", classname=owner, name=name)
        if outcome.kind != PASSED:
            child = ElementTree.SubElement(case, outcome.kind, message=NOT_XML.sub("?", outcome.message))
            child.text = NOT_XML.sub("?", outcome.details)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    ElementTree.ElementTree(suite).write(draft, encoding="utf-8")
    draft.replace(path)


class Recorder:
    """A pytest plug-in that writes each outcome at once, so a crash loses only the test that caused it."""

    def __init__(self, journal, done, only, timeout):
        self.journal = journal
        self.done = set(done)
        self.only = None if only is None else set(only)
        self.timeout = timeout
        self.stderr = os.dup(2)  # before pytest captures it
        self.running = COLLECTION
        self.outcome = Outcome(PASSED)

    def record(self, outcome):
        with open(self.journal, "a") as journal:
            print(json.dumps([self.running, *outcome]), file=journal)

    @staticmethod
    def name_of(item):
        return f"{item.cls.__name__ if item.cls else ''}::{item.name}"

    def pytest_collection_modifyitems(self, items):
        names = {self.name_of(item) for item in items} if self.only is None else self.only
        wanted = names - self.done
        items[:] = [item for item in items if self.name_of(item) in wanted]

    def pytest_collectreport(self, report):
        if report.failed:
            self.record(
                Outcome(CRASHED, report.longreprtext.strip().rpartition("\n")[2], report.longreprtext)
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.running = self.name_of(item)
        self.outcome = Outcome(PASSED)
        self.record(Outcome(CRASHED))  # stands unless the test ends
        faulthandler.dump_traceback_later(self.timeout, exit=True, file=self.stderr)
        result = yield
        faulthandler.cancel_dump_traceback_later()
        self.record(self.outcome)
        return result

    def pytest_runtest_logreport(self, report):
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self.outcome = Outcome(
                FAILED, crash.message if crash else report.longreprtext, report.longreprtext
            )
        elif (
            report.skipped and self.outcome.kind == PASSED and not hasattr(report, "context")
        ):  # not a subtest
            self.outcome = Outcome(
                SKIPPED, report.longrepr[2] if isinstance(report.longrepr, tuple) else "xfail"
            )


def work(request):
    """The child process: runs the tests of one file that the request asks for."""
    file = request.pop("file")
    return pytest.main(["-q", "--tb=native", "-p", "no:cacheprovider", file], plugins=[Recorder(**request)])


def describe_crash(status, log):
    if re.search(r"^Timeout \(", log, re.MULTILINE):
        return Outcome(CRASHED, "hung", log)
    return Outcome(CRASHED, f"the process ended with status {status}", log)


def complete(options, compiler, file, only=None, again=()):
    """Gives the outcomes, after running each test (or those of `only`) that has none or is in `again`."""
    report = options.results / compiler / f"{file}.xml"
    outcomes = read_report(report)
    outcomes.pop(COLLECTION, None)
    done = outcomes.keys() - set(again)
    environment = SETTINGS | os.environ | {"JAX_PLATFORMS": PLATFORMS[compiler]}
    while only is None or set(only) - done:
        with tempfile.TemporaryDirectory() as folder:
            journal, log = Path(folder, "journal"), Path(folder, "log")
            journal.touch()
            request = {
                "file": f"tests/{file}_test.py",
                "journal": str(journal),
                "done": [*done],
                "only": only,
                "timeout": options.timeout,
            }
            try:
                with log.open("w") as output:
                    status = subprocess.run(
                        [sys.executable, Path(__file__).resolve(), "--work"],
                        input=json.dumps(request).encode(),
                        cwd=options.clone,
                        env=environment,
                        stdout=output,
                        stderr=output,
                    ).returncode
            finally:  # keep what an interrupted run has found
                new = {
                    test: Outcome(*rest) for test, *rest in map(json.loads, journal.read_text().splitlines())
                }
                unfinished = [test for test, outcome in new.items() if outcome == Outcome(CRASHED)]
                outcomes |= {test: outcome for test, outcome in new.items() if test not in unfinished}
                write_report(report, outcomes)
            is_orderly = status in (
                pytest.ExitCode.OK,
                pytest.ExitCode.TESTS_FAILED,
                pytest.ExitCode.NO_TESTS_COLLECTED,
            )
            if COLLECTION in new or (is_orderly and not unfinished):
                break
            crash = describe_crash(status, log.read_text(errors="replace")[-8000:])
        outcomes[unfinished[0] if unfinished else COLLECTION] = crash
        write_report(report, outcomes)
        if not unfinished:
            break
        done |= new.keys()
    return outcomes


def passes(outcomes):
    return [test for test, outcome in outcomes.items() if outcome.kind == PASSED]


def compare(options, file):
    """Gives the number of tests that count, and hlow's outcome for each of those that it misses."""
    saved = read_report(options.results / "hlow" / f"{file}.xml")
    again = saved.keys() - passes(saved) if options.retry else ()
    if options.quick:
        ours = complete(options, "hlow", file, again=again)
        theirs = complete(options, "xla", file, only=[*ours.keys() - passes(ours)])
        counted = (set(passes(ours)) - theirs.keys()) | set(passes(theirs))
    else:
        theirs = complete(options, "xla", file)
        counted = set(passes(theirs))
        ours = complete(options, "hlow", file, only=[*counted], again=again)
    if COLLECTION in ours and not counted <= ours.keys():
        ours = dict.fromkeys(counted, ours[COLLECTION]) | ours
    elif (
        COLLECTION in ours and COLLECTION not in theirs
    ):  # it crashed on its way in or out, where no test is to blame
        counted.add(COLLECTION)
    if COLLECTION in theirs:
        print(f"{file}: XLA:CPU cannot run it: {theirs[COLLECTION].message}")
    outcomes = {
        test: ours.get(test, Outcome(SKIPPED, "not among the file's tests on hlow"))
        for test in sorted(counted)
    }
    return len(counted), {test: outcome for test, outcome in outcomes.items() if outcome.kind != PASSED}


def kind_of_error(outcome):
    """The start of its message, less the numbers that tell one case from the next."""
    return re.sub(r"\b\d[\w.]*", "N", " ".join(outcome.message.split()))[:160]


def print_misses(misses, names_shown):
    groups = collections.defaultdict(list)
    for test, outcome in misses.items():
        groups[kind_of_error(outcome)].append(test)
    for error, tests in sorted(groups.items(), key=lambda group: -len(group[1])):
        print(f"  {len(tests):4}  {error}")
        for test in tests[:names_shown]:
            print(f"          {test}")


def main():
    if sys.argv[1:] == ["--work"]:
        return work(json.load(sys.stdin))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clone", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("files", nargs="+", metavar="file", help="`lax` stands for tests/lax_test.py")
    parser.add_argument("--retry", action="store_true", help="run again the tests that hlow has missed")
    parser.add_argument(
        "--quick", action="store_true", help="run XLA only on the tests that hlow does not pass"
    )
    parser.add_argument("--timeout", type=float, default=300, help="the seconds after which a test has hung")
    parser.add_argument("--names", type=int, default=5, help="how many tests to name for each kind of error")
    options = parser.parse_args()
    for file in options.files:
        if not (path := options.clone / "tests" / f"{file}_test.py").exists():
            parser.error(f"there is no {path}")

    total = missed = 0
    for file in options.files:
        count, misses = compare(options, file)
        print(f"{file}: {count - len(misses)} of {count}")
        print_misses(misses, options.names)
        sys.stdout.flush()
        total += count
        missed += len(misses)
    print(f"{total - missed} of the {total} tests that pass on XLA:CPU pass on hlow")
    return total == 0 or missed > total // 50


if __name__ == "__main__":
    sys.exit(main())
