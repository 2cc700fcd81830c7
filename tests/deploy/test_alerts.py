import re
import subprocess
from pathlib import Path

CASES = Path(__file__).with_name("alerts_test.yaml")
RULES = Path(__file__).parents[2] / "deploy/monitoring/alerts.yaml"


def test_alerts_fire_when_they_should_and_only_then(tool):
    done = subprocess.run(
        [tool("promtool"), "test", "rules", CASES], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_every_alert_has_a_case():
    alerts = [set(re.findall(r"Moeray\w+", path.read_text())) for path in (RULES, CASES)]
    assert alerts[0] == alerts[1]
