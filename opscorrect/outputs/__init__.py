"""Outputs that appear only when complete, record their inputs, and never overwrite one of them."""

from opscorrect.outputs.dependencies import (
    check_inputs_current,
    compute_file_digest,
    compute_fingerprint,
    get_file_stamp,
)
from opscorrect.outputs.manifests import (
    FORMATS,
    MANIFEST,
    Manifest,
    check_format,
    create_manifest,
    find_manifest,
    read_manifest,
)
from opscorrect.outputs.staging import DirectoryOutput, FileOutput, StagedOutput
from opscorrect.outputs.writers import require_space, write_csv, write_h5ad, write_json

__all__ = [
    "FORMATS",
    "MANIFEST",
    "DirectoryOutput",
    "FileOutput",
    "Manifest",
    "StagedOutput",
    "check_format",
    "check_inputs_current",
    "compute_file_digest",
    "compute_fingerprint",
    "create_manifest",
    "find_manifest",
    "get_file_stamp",
    "read_manifest",
    "require_space",
    "write_csv",
    "write_h5ad",
    "write_json",
]
