"""`torch-bridge selfcheck`: sample calls, the checks on them, and the report."""
