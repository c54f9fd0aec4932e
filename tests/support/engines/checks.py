"""For a job that runs several checks in one engine, since starting that takes longer than they do."""

import json
import traceback

import torch


def record_failures(result, checks, *arguments):
    """Writes each check's failure by its name, or null."""
    failures = {}
    for check in checks:
        torch.manual_seed(0)
        try:
            check(*arguments)
        except Exception:
            failures[check.__name__] = traceback.format_exc()
        else:
            failures[check.__name__] = None
    result.write_text(json.dumps(failures))
