"""Check that this user can serve from the NPU, and say how to fix what is wrong."""

import argparse
import json
import sys
from dataclasses import asdict

from iron_serve.cli.options import settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print the findings as JSON")
    add("--model", metavar="M", help="also load this model, and run a prompt through it")
    add("--bits", type=int, choices=(4,), help="round the model's layers to 4 bits, if they are wider")
    add("--device", choices=("npu", "npu-sim"), help="(default: npu)")


def run(arguments: argparse.Namespace) -> None:
    from iron_serve.devices.doctor import examine

    findings = []
    for finding in examine(settings(arguments), with_model=arguments.model is not None):
        findings.append(finding)
        if not arguments.json:
            print(f"{finding.status:8}{finding.name:13}{finding.detail}", flush=True)
            if finding.fix:
                print(f"{'':21}To fix it: {finding.fix}")
    ok = all(finding.status != "failed" for finding in findings)
    if arguments.json:
        print(json.dumps({"ok": ok, "findings": [asdict(finding) for finding in findings]}, indent=2))
    if not ok:
        sys.exit(1)
