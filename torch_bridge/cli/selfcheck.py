"""`torch-bridge selfcheck`."""

import json

from jaxmodel.support.progress import say
from jaxmodel.terminal.console import Parser, positive_int
from torch_bridge.cli import runtime
from torch_bridge.device import choose_device

_DTYPES = ("float32", "bfloat16", "float16")


def main(words: list[str]) -> int:
    parser = Parser(
        "torch-bridge selfcheck",
        "Compare each fused operator with its plain version on the device, and each plain one\n"
        "with float32 on the CPU, and time them. If one fails, the exit status is 1 and the\n"
        "report ends with the switch that avoids it. On a CPU, only the plain operators run.",
        "torch-bridge selfcheck --device npu",
    )
    runtime.add_device(parser)
    parser.add_argument(
        "--dtype",
        action="append",
        choices=_DTYPES,
        help="a type to check; may be repeated (default: all three, or on the CPU, where float32 "
        "is the reference, the other two)",
    )
    parser.add_argument(
        "--repeats",
        type=positive_int,
        default=10,
        metavar="N",
        help="timed calls for each case (default: 10)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    args = parser.parse_args(words)

    device, reason = choose_device(args.device)
    from torch_bridge.selfcheck.checks import selfcheck

    say(f"checking on {device}: {reason}")
    report = selfcheck(
        device,
        dtypes=dict.fromkeys(args.dtype or (_DTYPES[1:] if device.type == "cpu" else _DTYPES)),
        repeats=args.repeats,
    )
    print(json.dumps(report.to_dict(), indent=2) if args.json else report)
    return 0 if report.passed else 1
