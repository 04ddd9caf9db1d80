"""Every GPU check and timing within a time limit: `python -m bench.gpu_check --out DIR`.

Results and logs are saved as they come, in DIR/results and in the archive DIR/results.tar.gz. It needs no network,
no DALI and no installed copy of fastadv. `--device cpu` rehearses each kind of stage on small inputs.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from bench.stage_scheduler import Stage, run_stages

ROOT = Path(__file__).resolve().parents[1]
_CONTENDERS = ("fastadv", "cuda graph", "torchattacks", "fastadv compiled")
FP8_CONTENDER = "fastadv fp8"
_GPU_TASKS: list[dict[str, Any]] = [
    {"method": "sads", "model": "lenet-plus"},
    {"method": "pgd", "model": "lenet-plus"},
    {"method": "sads", "model": "resnet34"},
    {"method": "pgd", "model": "resnet34"},
    {"method": "pgd", "model": "torchvision:resnet50", "image_size": 224, "steps": 3, "batch_size": 64},
]


def list_stages(output_directory: Path, device: str, cifar10_path: Path | None = None) -> Iterator[Stage]:
    """Yield the stages, the most valuable first."""

    def make_timed_stage(name: str, function: str, timeout: float, **keywords: Any) -> Stage:
        keywords["output_directory"] = str(output_directory)
        return Stage(name.replace(" ", "-"), ["-m", "bench.gpu_stages", function, json.dumps(keywords)], timeout)

    tasks = _GPU_TASKS
    contenders = _CONTENDERS
    table_4 = {"mnist": {}, "cifar10": {}}
    table_4_methods: list[str] = []
    commands = ["train sads --amp --out RUN", "eval RUN --amp --limit 1000"]
    training_options: dict[str, Any] = {}
    image_count = 1000
    doctor_flags = []
    own_loop_models = ["lenet-plus", "resnet18"]
    own_loop_flags = ["--attacks", "pgd", "--rounds", "3"]
    test_paths = ["tests", "--numprocesses", "3"]
    auto_options: dict[str, Any] = {"data": str(cifar10_path), "preset": "cifar10"}
    auto_timeouts = {"15s": 100, "2m": 240} if cifar10_path else {}
    if device == "cpu":
        auto_options = {"preset": "mnist", "model": "slim", "limit": 16, "eps": 0.5}
        auto_timeouts = {"1s": 120}
        tasks = [{"method": "pgd", "model": "slim", "steps": 2, "batch_size": 8}]
        contenders = _CONTENDERS[:3]
        table_4 = {"mnist": {"model": "slim", "batch_size": 8}}
        table_4_methods = ["fgsm"]
        commands = ["train fgsm --model slim --limit 512 --epochs 4 --out RUN"]
        training_options = {"model": "slim", "limit": 512, "epochs": 4, "eps": 0.5}
        image_count = 2
        doctor_flags = ["--no-compile"]
        own_loop_models = ["compact"]
        own_loop_flags = ["--attacks", "fgsm", "--rounds", "1", "--batch-size", "8"]
        test_paths = ["tests/kernels"]

    yield Stage("doctor", ["-m", "fastadv", "doctor", "--device", device, "--json", *doctor_flags])
    yield Stage("gpu-tests", ["-m", "pytest", "-m", "gpu", "-v", "-p", "no:cacheprovider", *test_paths])
    for task in tasks:
        supports_fp8_attack = task["method"] == "pgd" and "resnet" in task["model"]
        for contender in (*contenders, FP8_CONTENDER) if supports_fp8_attack else contenders:
            name = f"step-{task['method']}-{task['model'].rpartition(':')[2]}-{contender}"
            yield make_timed_stage(name, "time_step", 30, contender=contender, task_fields=task | {"device": device})
    for model in own_loop_models:
        yield make_timed_stage(
            f"own-loop-{model}",
            "time_module",
            90,
            module="bench.compare_own_loop",
            device=device,
            filename=f"{device}-own-loop-{model}.json",
            flags=["--models", model, *own_loop_flags],
        )
    yield make_timed_stage("commands", "time_whole_commands", 120, device=device, commands=commands)
    for data, options in table_4.items():
        options = options | {"data": data, "device": device}
        yield make_timed_stage(f"table-4-{data}", "time_epochs", 90, methods=table_4_methods, options=options)
    yield make_timed_stage(
        "kernels", "time_module", 90, module="bench.compare_kernels", device=device, filename=f"{device}-kernels.json"
    )
    yield make_timed_stage(
        "autoattack", "time_evaluation", 180, device=device, image_count=image_count, options=training_options
    )
    for budget, timeout in auto_timeouts.items():
        options = auto_options | {"budget": budget}
        yield make_timed_stage(f"auto-{budget}", "measure_auto_accuracy", timeout, device=device, options=options)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--timeout", type=float, default=540, help="seconds for all stages together")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="STAGE", help="names or globs, as in 'step-*'")
    parser.add_argument("--cifar10", type=lambda text: Path(text).resolve(), help="an .npz file, for the stages auto-*")
    arguments = parser.parse_args()
    output_directory = arguments.out.resolve() / "results"
    stages = list(list_stages(output_directory, arguments.device, arguments.cifar10))
    selected = [stage for stage in stages if any(fnmatch(stage.name, pattern) for pattern in arguments.only)]
    if not selected:
        parser.error(f"--only matches no stage. Choose from: {', '.join(stage.name for stage in stages)}.")
    output_directory.mkdir(parents=True, exist_ok=True)

    os.chdir(ROOT)
    search_path = filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "PYTHONUNBUFFERED": "1"}
    # The stages already occupy every core.
    environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    statuses = run_stages(selected, output_directory, arguments.timeout, environment)
    unsuccessful = {name: status for name, status in statuses.items() if status != "ok"}
    print(f"{len(statuses) - len(unsuccessful)} of {len(statuses)} stages passed. Others: {unsuccessful}")
    return int(bool(unsuccessful))


if __name__ == "__main__":
    sys.exit(main())
