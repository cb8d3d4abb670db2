"""`jaxmodel generate`."""

import functools
from collections.abc import Sequence

from jaxmodel.checkpoint.sources import open_source
from jaxmodel.cli import runtime
from jaxmodel.cli.arguments import add_base_argument
from jaxmodel.config import MeshConfig
from jaxmodel.terminal import generating
from jaxmodel.terminal.console import Parser


def main(argv: Sequence[str]) -> None:
    parser = Parser(
        "jaxmodel generate",
        "Continue prompts in JAX. MODEL may also be a run folder.",
        'jaxmodel generate runs/tiny --prompt "The " --max-new-tokens 100',
    )
    generating.add_arguments(parser)
    parser.add_argument("--mesh", metavar="AXES", help="spread the model over devices: tp=2,ep=2")
    parser.add_argument("--adapter", metavar="FOLDER", help="a PEFT adapter to merge in")
    add_base_argument(parser.add_argument)
    args = parser.parse_args(argv)
    sizes = MeshConfig.parse(args.mesh) if args.mesh else None
    runtime.prepare(sizes.devices if sizes else 1)

    from jaxmodel.model.generation import decode
    from jaxmodel.model.weights import from_stored
    from jaxmodel.sharding import make_mesh

    mesh = make_mesh(**sizes.to_dict()) if sizes else None
    stored = open_source(args.model, base=args.base, adapter=args.adapter).with_rope_length(
        args.rope_length
    )
    request = generating.Request(args, stored.config, stored.assets)
    model = from_stored(stored, dtype=args.dtype, mesh=mesh)
    request.run(functools.partial(decode, model, batch_size=args.batch_size))
