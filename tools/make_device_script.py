"""Write tools/validate_on_device.py from the modules of npubridge/validation/runner/."""

from pathlib import Path

from npubridge.validation.script import standalone_script

if __name__ == "__main__":
    script = Path(__file__).with_name("validate_on_device.py")
    script.write_text(standalone_script(), encoding="utf-8", newline="\n")
    script.chmod(0o755)
