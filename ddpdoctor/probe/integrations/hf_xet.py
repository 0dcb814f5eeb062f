"""hf_xet, which uploads to the Hugging Face hub from native code, and fetches its own token."""

from __future__ import annotations

from ..core.integration import Integration
from ..core.patching import wrap
from ..guard import network

_refuse = network.refusing("an upload through hf_xet")
# Versions before the one with sessions have only the functions.
_UPLOADS = ("XetSession.new_upload_commit", "upload_files", "upload_bytes")

INTEGRATION = Integration(
    "hf_xet", "1.8", patches={"guard": [wrap("hf_xet", name, _refuse) for name in _UPLOADS]}
)
