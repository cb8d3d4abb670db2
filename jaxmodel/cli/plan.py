"""`jaxmodel plan`."""

import argparse
import json
import os
from typing import get_args

from jaxmodel.cli.arguments import given
from jaxmodel.config import MeshConfig, RunConfig, TrainConfig, preset
from jaxmodel.config.presets import PRESETS
from jaxmodel.config.training import Remat
from jaxmodel.plan.shortlist import shortlist
from jaxmodel.plan.topology import Topology, has_compiler
from jaxmodel.support.errors import InputError
from jaxmodel.terminal.console import Parser, positive_int

_FIELDS = ("batch_size", "seq_len", "accumulation", "remat", "dtype")


def _parser() -> Parser:
    parser = Parser(
        "jaxmodel plan",
        "Report what the training step needs on a TPU slice, with no TPU: from the TPU compiler\n"
        "if it is installed, and otherwise as an estimate from the traced step.\n"
        "Without a mesh, a few promising layouts are planned and one is recommended.\n"
        "The exit status is 1 if nothing fits.",
        "jaxmodel plan --preset hybrid-8b --topology v6e-64",
    )
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--preset", metavar="NAME", help=f"one of: {', '.join(PRESETS)}")
    add("--config", metavar="FILE.toml", help="a run config")
    add("--model", metavar="MODEL", help="a model folder, a run folder or a hub id")
    add("--megatron", action="store_true", help="take all other flags as a launch script's")
    add = parser.add_argument
    add("--topology", required=True, metavar="NAME", help="such as v5e-256, v5p-128 or v6e-64")
    add("--mesh", metavar="AXES", help="plan this layout alone: fsdp=16,tp=4")
    add("--batch-size", type=positive_int, metavar="N", help="sequences in a step")
    add("--seq-len", type=positive_int, metavar="N", help="tokens in a sequence")
    add("--accumulation", type=positive_int, metavar="N", help="parts that a batch is split into")
    add("--remat", choices=get_args(Remat), help="what the backward pass recomputes")
    add("--dtype", choices=("float32", "bfloat16"), help="what to compute in")
    add("--candidates", type=positive_int, default=2, metavar="N", help="layouts to plan (2)")
    add("--estimate", action="store_true", help="estimate in seconds, even with the compiler")
    add("--json", action="store_true", help="print one JSON object")
    return parser


def _run_config(args: argparse.Namespace, script: list[str], devices: int) -> RunConfig:
    if args.preset is not None:
        return preset(args.preset)
    if args.config is not None:
        return RunConfig.from_toml(args.config)
    if args.megatron:
        from jaxmodel.formats import megatron

        return megatron.run_config(script, devices=devices)
    from jaxmodel.checkpoint.sources import open_config

    model = open_config(args.model)[1]
    length = min(4096, model.max_length or 4096)
    train = TrainConfig(batch_size=devices, seq_len=length, dtype="bfloat16", remat="full")
    return RunConfig(model=model, train=train)


def _check_layout(config: RunConfig, topology: Topology) -> None:
    mesh, run = config.mesh, config.train
    if mesh.devices != topology.device_count:
        raise InputError(
            f"the mesh {mesh} has {mesh.devices} devices, and {topology} has "
            f"{topology.device_count}; "
            "change --mesh or --topology"
        )
    config.model.check_mesh(mesh)
    if run.batch_size % (run.accumulation * mesh.data_shards):
        raise InputError(
            f"a batch of {run.batch_size} in {run.accumulation} parts does not divide over "
            f"dp x fsdp x ep = {mesh.data_shards}; change --batch-size or --mesh"
        )


def main(argv: list[str]) -> int:
    parser = _parser()
    args, script = parser.parse_known_args(argv)
    if script and not args.megatron:
        parser.error(f"unrecognized arguments: {' '.join(script)}")
    topology = Topology.parse(args.topology)
    mesh = args.mesh and MeshConfig.parse(args.mesh)
    estimate = args.estimate or not has_compiler()
    if estimate:
        os.environ["JAX_PLATFORMS"] = "cpu"  # Tracing needs no device, so it takes none.
    else:
        topology.devices()
    config = _run_config(args, script, topology.device_count)
    train = config.train.replace(**given(args, *_FIELDS))
    config = config.replace(train=train, mesh=mesh or config.mesh)
    if mesh or config.mesh.devices > 1:
        _check_layout(config, topology)
        layouts = [config]
    else:
        layouts = shortlist(config, topology, remat=args.remat, accumulation=args.accumulation)

    from jaxmodel.plan import report, search

    plans = search.best_first(layouts, topology, args.candidates, estimate=estimate)
    text = report.as_text(plans, megatron=args.megatron)
    print(json.dumps(report.as_json(plans), indent=2) if args.json else text)
    return 0 if plans[0].fits else 1
