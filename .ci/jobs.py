"""What CI checks. Each job builds new environments, and all that gate use .ci/locks/."""

import os
import re
import sys
import tempfile
from pathlib import Path
from shlex import quote

from gate import Job, Step, run

REPO = Path(__file__).resolve().parents[1]
OFFLINE = {"JAX_PLATFORMS": "cpu", "NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1"}

LIBTPU = "libtpu==0.0.55"
"""The one that goes with the JAX of python-3.12."""
LLAMA_CPP = "llama.cpp=9222=cpu*"
OPTIONAL = {"libtpu": "^libtpu=", "the CUDA compiler": "^(jax-cuda|nvidia-cuda-nvcc)"}

WHEEL, GIT_URL = '"$(echo "$WORK"/dist/*.whl)"', quote(f"jaxtrain @ git+{REPO.as_uri()}")
PAIR = quote("^(jax|flax)=")
PROGRAMS = "tests/run/test_accelerator_programs.py"
COMPILED = f"{PROGRAMS} tests/run/test_task_programs.py tests/hardware/test_targets.py"
LOWERED = "-m tpu_lowering tests/run/test_tpu_lowering.py"

# The only reasons for which a test may skip.
RUN_BY_OTHER_STEPS = (
    "needs (libtpu|Kaggle's libtpu|the tpu-plan extra|the gpu-plan extra)",
    "llama-(server|quantize) is not on the PATH",
)
NEVER_IN_CI = ("set JAXTRAIN_TEST_HUB=1", "could not import 'timm'")
# The other stacks lack the references. The readme job runs those tests, and may not skip them.
ON_EVERY_STACK = ("could not import 'torch'", "needs Kaggle's libtpu")
ONLY_IN_CORE = (
    "could not import '(datasets|jsonschema|nbclient|nbformat|polars|tensorboard|tensorflow)",
    "ViT's processor does not crop in transformers 5.0",
)


def find_python(version: str) -> str:
    """Bash for an interpreter's path. pyenv's shim fails unless its version is the chosen one."""
    places = f'python{version} "${{PYENV_ROOT:-$HOME/.pyenv}}"/versions/{version}.*/bin/python'
    ask = "\"$each\" -c 'import sys; print(sys.executable)' 2>/dev/null"
    return f"""python=$(for each in {places}; do {ask} && break; done) ||
        {{ echo "Python {version} is not installed."; exit 1; }}"""


def is_all_locked(environment: str, lock: str) -> str:
    listed = f"uv pip list -q --python {environment} --exclude jaxtrain --exclude pip"
    return f"""names=$({listed} --format freeze | cut -d= -f1)
        if grep -vxFf <(cut -d= -f1 {lock}) <<<"$names"; then
            echo "The packages above are not in {lock}. Run .ci/lock."; exit 1
        fi"""


class Stack:
    """Scripts for one environment. Its `lock` names a file of .ci/locks/."""

    def __init__(self, name: str, python: str, lock: str | None = None) -> None:
        self._folder, self._python = f'"$WORK"/{name}', python
        self._lock = lock and f".ci/locks/{lock}.txt"
        self._pip = f"uv pip install -q --python {self._folder}"

    def create(self, requirements: str) -> str:
        venv = f'uv venv -q --python "$python" {self._folder}'
        return "\n".join([find_python(self._python), venv, self.install(requirements)])

    def install(self, requirements: str) -> str:
        if not self._lock:
            return f"{self._pip} {requirements}\n{self.pair}"
        return f"{self._pip} -c {self._lock} {requirements}"

    def add(self, requirements: str) -> str:
        """Installs, and fails if that changes a package that was there."""
        return f"""before=$({self._freeze})
            {self.install(requirements)}
            diff /dev/null <(comm -23 <(sort <<<"$before") <({self._freeze} | sort))"""

    def download(self, tool: str, requirements: str, needs: Step) -> Step:
        return Step(f"install {tool}", f"{self._pip} {requirements}", needs, is_download=True)

    def digits(self) -> str:
        """Trains from an empty folder, so that only the installed package can be imported."""
        return f"""config=$PWD/configs/digits.yaml
            cd "$(mktemp -d -p "$WORK")"
            JAXTRAIN_CACHE=$PWD/cache {self._folder}/bin/jaxtrain train --config "$config" 2>log ||
                {{ cat log; exit 1; }}"""

    def tests(
        self, arguments: str, needs: Step, name: str | None = None, may_skip: tuple[str, ...] = ()
    ) -> Step:
        # The README's command is the longest step, so it gets the cores first.
        pytest = f"nice -n 8 {self._folder}/bin/python -m pytest -q -p no:cacheprovider {arguments}"
        return Step(name or f"pytest {arguments}", pytest, needs, may_skip=may_skip)

    def marked(self, markers: str, needs: Step, name: str | None = None) -> Step:
        may_skip = ON_EVERY_STACK + (ONLY_IN_CORE if "core" in markers else ())
        return self.tests(f"-m {quote(markers)}", needs, name, may_skip)

    def first_run(self, name: str, *scripts: str) -> Step:
        checked = [is_all_locked(self._folder, self._lock)] if self._lock else []
        return Step(name, "\n".join([*scripts, *checked, self.digits()]))

    @property
    def pair(self) -> str:
        return f"{self._freeze} | grep -E {PAIR}"

    @property
    def _freeze(self) -> str:
        return f"uv pip freeze -q --python {self._folder}"


def pins(tool: str, name: str) -> str:
    """A runtime's own versions. With no dependencies, only the download itself can fail."""
    lines = (REPO / f".ci/images/{name}.txt").read_text().splitlines()
    first, *rest = [line for line in lines if re.match(OPTIONAL[tool], line)]
    return " ".join(["--no-deps", first, *rest])


def image(name: str, python: str) -> tuple[Stack, Step]:
    """A runtime's packages, but for the optional ones, and then jaxtrain over them."""
    stack, optional = Stack(name, python, name), quote("|".join(OPTIONAL.values()))
    shipped = stack.create(f"-r <(grep -vE {optional} .ci/images/{name}.txt)")
    title = "the wheel changes no package, and trains"
    return stack, stack.first_run(title, shipped, stack.add(f"{WHEEL} pytest"))


def set_up() -> Job:
    script = f"""git -C {quote(str(REPO))} ls-files -z |
            tar -C {quote(str(REPO))} --null -T - -cf - | tar -xf -
        python3 -m venv "$WORK"/tools
        "$WORK"/tools/bin/pip install -q -c .ci/locks/python-3.11.txt uv
        ln -s ../tools/bin/uv "$WORK"/bin/uv
        uv build -q --wheel --out-dir "$WORK"/dist"""
    return Job("set-up", [Step("build the wheel", script)])


def readme() -> Job:
    lock, pytest = ".ci/locks/python-3.11.txt", ".venv/bin/python -m pytest -q"
    [command] = re.findall(".*-m venv .*pytest.*", (REPO / "README.md").read_text())
    pip = f'{find_python("3.11")}\nexport PATH="${{python%/*}}:$PATH" PIP_CONSTRAINT={lock}'
    chromium = "command -v chromium || { apt-get update -qq && apt-get install -y -qq chromium; }"
    install = f"{pip}\npython -m venv .venv\n.venv/bin/pip install -qq -e '.[test]'"
    lint = f"{pip}\n.venv/bin/pip install -qq -e '.[lint]'\n{is_all_locked('.venv', lock)}"
    llama = f'micromamba create -q -y -p "$WORK"/llama -c conda-forge {quote(LLAMA_CPP)}'
    gguf = f"""PATH=$PATH:$WORK/llama/bin
        {pytest} -m 'llama_cpp and not hub' tests/inference/test_gguf.py"""
    linters = ("ruff check", "ruff format --check", "lint-imports", "mypy")
    skips = RUN_BY_OTHER_STEPS + NEVER_IN_CI
    return Job(
        "readme",
        [
            Step("install chromium", f"{{ {chromium}; }} | tail -n 1"),
            installed := Step("install", install),
            Step("the README's test command", f"{pip}\n{command}", installed, may_skip=skips),
            Step(
                "pytest -m slow",
                f"{pytest} -n 2 --dist loadfile -m slow",
                installed,
                may_skip=skips,
            ),
            linting := Step("install the linters", lint, installed),
            *(Step(linter, f".venv/bin/{linter}", linting) for linter in linters),
            tool := Step("install llama.cpp", llama, installed, is_download=True),
            Step("pytest -m llama_cpp", gguf, tool),
        ],
    )


def colab_tpu() -> Job:
    stack, built = image("colab-tpu", "3.13")
    compiles = f"{PROGRAMS} -k 'splash_is_in_the_step or (plan_for_a_tpu_adds and v5e)'"
    plans = "\n".join([stack.add(f"{WHEEL}'[tpu-plan]'"), stack.digits()])
    return Job(
        "colab-tpu",
        [
            built,
            stack.marked("core", built),
            stack.tests(LOWERED, built, "pytest -m tpu_lowering"),
            # This runtime has no TensorFlow, so a tfds: source asks for the extra.
            tfds := Step("tfds changes no package", stack.add(f"{WHEEL}'[tfds]'"), built),
            stack.marked("stack", tfds),
            tool := stack.download("libtpu", pins("libtpu", "colab-tpu"), built),
            Step("tpu-plan changes no package, and trains", plans, tool),
            stack.tests(compiles, tool, "Splash and plan, on its libtpu"),
        ],
    )


def colab_gpu() -> Job:
    stack, built = image("colab-gpu", "3.13")
    cuda = pins("the CUDA compiler", "colab-gpu")
    plans = "\n".join([stack.add(f"{WHEEL}'[gpu-plan]'"), stack.digits()])
    return Job(
        "colab-gpu",
        [
            built,
            # First, so that the other tests have the whole image whenever it can be had.
            tool := stack.download("the CUDA compiler", cuda, built),
            Step("gpu-plan changes no package, and trains", plans, tool),
            Step("hf changes no package", stack.add(f"{WHEEL}'[hf]'"), built),
            stack.marked("stack", built),
            stack.marked("notebook", built),
        ],
    )


def kaggle_gpu() -> Job:
    stack, built = image("kaggle-gpu", "3.12")  # It has the oldest version of most packages.
    return Job("kaggle-gpu", [built, stack.marked("core or stack", built)])


def kaggle_tpu() -> Job:
    stack, built = image("kaggle-tpu", "3.12")
    monitor = "tests/run/test_stacks.py -k 'kaggles_libtpu or digits_train'"
    return Job(
        "kaggle-tpu",
        [
            built,
            stack.marked("stack", built),
            tool := stack.download("libtpu", pins("libtpu", "kaggle-tpu"), built),
            stack.tests(monitor, tool, "the digits and the monitor, on its libtpu"),
        ],
    )


def with_our_newest(name: str) -> tuple[Stack, Step]:
    stack = Stack(name, "3.12", "python-3.12")
    # The tests of folds read their files with pandas.
    return stack, stack.first_run("the wheel trains", stack.create(f"{WHEEL} pytest pandas"))


def python_312() -> Job:
    stack, built = with_our_newest("python-3.12")
    lowered = stack.tests(LOWERED, built, "pytest -m tpu_lowering")
    return Job("python-3.12", [built, stack.marked("core", built), lowered])


def gpu_compiler() -> Job:
    stack, built = with_our_newest("gpu-compiler")
    extra = f"-c .ci/locks/python-3.12.txt {WHEEL}'[gpu-plan]'"
    tool = stack.download("the CUDA compiler", extra, built)
    tests = stack.tests(f"-m gpu_compiler {COMPILED}", tool, "pytest -m gpu_compiler")
    return Job("gpu-compiler", [built, tool, tests])


def tpu_compiler() -> Job:
    stack, built = with_our_newest("tpu-compiler")
    tool = stack.download("libtpu", f"-c <(echo {LIBTPU}) {WHEEL}'[tpu-plan]'", built)
    tests = stack.tests(f"-m tpu_compiler {COMPILED}", tool, "pytest -m tpu_compiler")
    return Job("tpu-compiler", [built, tool, tests])


def installs() -> Job:
    """JAX and Flax are left to jaxtrain's own bounds, which must pick the locked pair."""
    steps = []
    for python in ("3.11", "3.12", "3.13"):
        lock = f".ci/locks/python-{python}.txt"
        others = f"-c <(grep -vE '^(jax|jaxlib|flax)=' {lock})"
        for kind, source in (("wheel", WHEEL), ("git URL", GIT_URL)):
            stack = Stack(f"install-{len(steps)}", python)
            picked = f"diff <({stack.pair}) <(grep -E {PAIR} {lock})"
            title = f"a {kind} trains on {python}"
            steps.append(stack.first_run(title, stack.create(f"{others} {source}"), picked))
    return Job("installs", steps)


def newest() -> Job:
    """What users get today, and what they would get without the upper bounds."""
    stack = Stack("newest", "3.13")
    built = stack.first_run("a plain install trains", stack.create(f"{WHEEL} pytest pandas"))
    beyond = stack.first_run("the newest JAX and Flax train", stack.install("--upgrade jax flax"))
    return Job(
        "newest",
        [
            built,
            stack.marked("core", built),
            beyond,
            stack.marked("core", beyond, "pytest -m core, on those"),
        ],
        gates=False,
    )


def all_jobs() -> list[Job]:
    longest_first = (readme, gpu_compiler, colab_tpu, kaggle_gpu, python_312, colab_gpu)
    return [job() for job in (*longest_first, tpu_compiler, kaggle_tpu, installs, newest)]


def main(names: list[str]) -> int:
    jobs = {job.name: job for job in all_jobs()}
    if unknown := set(names) - set(jobs):
        sys.exit(f"There is no job {min(unknown)}. Choose from: {', '.join(jobs)}.")
    # Without leave to write bytecode, each process would compile every import.
    for name in ("JAXTRAIN_TEST_CACHE", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as work:
        for folder in ("bin", "tree"):
            Path(work, folder).mkdir()
        os.chdir(Path(work, "tree"))
        os.environ.update(
            OFFLINE,
            WORK=work,
            PATH=f"{work}/bin:{os.environ['PATH']}",
            PIP_COMPILE="0",  # Like uv. Most installed modules are never imported.
            UV_NO_CONFIG="1",
            UV_BUILD_CONSTRAINT=f"{work}/tree/.ci/locks/python-3.11.txt",
        )
        return run(set_up(), [jobs[name] for name in names or jobs])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
