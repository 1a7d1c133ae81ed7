"""`rec init` on an event log: what it decides, read back from the job."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import rec
from rec_tools.init import event_log

ROLES = ("--user", "customer", "--item", "sku", "--time", "at")
USERS, EACH = 40, 10
ROWS = USERS * EACH
TIMES = pd.Series(pd.date_range("2024-01-01", periods=ROWS, freq="6h"))


@pytest.fixture(autouse=True)
def in_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def write_log(items_each=EACH, **columns):
    """Users take turns, and each goes round `items_each` items."""
    user, turn = np.arange(ROWS) % USERS, np.arange(ROWS) // USERS
    log = {"customer": user + 1, "sku": 100 + user + turn % items_each, "at": TIMES} | columns
    pd.DataFrame(log).to_csv("events.csv", index=False)


@pytest.fixture
def init(cli):
    def run(*options):
        status, printed = cli("init", "events.csv", *ROLES, *options)
        assert status == 0, printed
        rec.load_job("job.yaml")
        return yaml.safe_load(Path("job.yaml").read_text("utf-8"))

    return run


@pytest.fixture
def refusal(cli):
    def run(*options):
        status, printed = cli("init", "events.csv", *options)
        assert status == 2, printed
        assert not Path("job.yaml").exists()
        return " ".join(printed.split())

    return run


@pytest.mark.parametrize(("items_each", "share"), [(EACH, "0.0%"), (4, "60.0%")])
def test_seen_items_are_excluded_only_where_items_do_not_repeat(init, items_each, share):
    write_log(items_each)
    model = init()["model"]
    assert model["exclude_seen"] == (items_each == EACH) == ("repeat" not in model["sources"])
    assert model["period"] == "10d"  # It holds a tenth of the events.
    assert f"# {share} of the events repeat" in Path("job.yaml").read_text()


def test_rows_without_a_user_are_counted(init):
    write_log(customer=["NA"] * 7 + [str(1 + row % USERS) for row in range(7, ROWS)])
    init()
    text = Path("job.yaml").read_text()
    assert "Read 393 events of 40 users" in text
    assert "Left out 7 rows" in text


@pytest.mark.parametrize(
    ("column", "values", "suggested"),
    [
        ("Quantity", [2, 1, 6, -1], {"positive": {"Quantity": {"min": 1}}}),
        ("Quantity", [2, 1, 6, 1], {}),
        ("rating", [0.5, 3, 4, 5], {"positive": {"rating": {"min": 4}}}),
        (
            "event_type",
            ["view", "view", "view", "buy"],
            {"positive": {"event_type": ["buy"]}, "weight": {"event_type": {"view": 1, "buy": 3}}},
        ),
        (
            "action",
            ["buy", "buy", "buy", "return\nx: 1"],
            {"positive": {"action": {"not": ["return\nx: 1"]}}},
        ),
        (
            "event",
            ["cart", "cart", "buy", "refund"],
            {
                "positive": {"event": {"not": ["refund"]}},
                "weight": {"event": {"cart": 1, "buy": 3, "refund": 0}},
            },
        ),
        ("price", [2, 1, 6, -1], {}),
    ],
)
def test_suggestions_are_comments_that_work_once_uncommented(init, cli, column, values, suggested):
    write_log(**{column: values * (ROWS // 4)})
    plain = init()["log"]
    assert plain == {"events": "events.csv", "user": "customer", "item": "sku", "time": "at"}
    text = re.sub(r"# (positive|weight): ", r"\1: ", Path("job.yaml").read_text())
    Path("job.yaml").write_text(text)
    assert yaml.safe_load(text)["log"] == plain | suggested
    rec.load_job("job.yaml")


def test_the_tables_ids_and_descriptions_are_found(init):
    write_log()
    ids = np.arange(100, 160)
    items = {
        "stock": ids[::-1],
        "id": ids,
        "name": [f"blue mug {each}" for each in ids],
        "shelf": ["a", "b"] * 30,
    }
    pd.DataFrame(items).to_csv("items.csv")
    pd.DataFrame({"age": np.arange(USERS) % 9 + 20, "number": np.arange(USERS) + 1}).to_csv("users.csv")
    job = init("--items", "items.csv", "--users", "users.csv", "--output", "job.yaml")
    assert (job["log"]["item_key"], job["log"]["user_key"]) == ("id", "number")
    assert (job["model"]["text_fields"], job["model"]["attribute_fields"]) == (["name"], ["shelf"])


def test_ids_that_may_be_in_either_column_must_be_named(init, refusal):
    write_log()
    pd.DataFrame({"old": np.arange(100, 160), "new": np.arange(159, 99, -1)}).to_csv("items.csv", index=False)
    assert "may be in old or new" in refusal(*ROLES, "--items", "items.csv")
    assert init("--items", "items.csv", "--item-key", "new")["log"]["item_key"] == "new"


def test_day_and_month_are_not_guessed(init, refusal):
    write_log(at=[f"{1 + row % 12:02}/{1 + row // 40:02}/2024" for row in range(ROWS)])
    assert "--time-format" in refusal(*ROLES)
    assert init("--time-format", "%d/%m/%Y")["log"]["time_format"] == "%d/%m/%Y"
    assert "to 2024-10-12" in Path("job.yaml").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((), "lacks --label"),
        (ROLES[:4], "lacks --time"),
        ((*ROLES, "--label", "sku"), "--label and --user are for different kinds of job"),
        (("--user", "Customer", *ROLES[2:]), "Did you mean 'customer'?"),
        (("--user", "sku", *ROLES[2:]), "three different columns"),
        ((*ROLES, "--item-key", "id"), "Give it with --items"),
        ((*ROLES, "--items", "events.csv"), "'sku'"),
    ],
)
def test_bad_options_are_refused_with_their_cause(refusal, options, cause):
    write_log()
    assert cause in refusal(*options)


def test_a_log_of_one_day_is_too_short(refusal):
    write_log(at=["2024-03-01"] * ROWS)
    assert "too short" in refusal(*ROLES)


def test_without_the_recommender_the_remedy_names_its_package(refusal, monkeypatch):
    write_log()
    monkeypatch.setattr(event_log, "entry_points", lambda **_: ())
    assert "pip install rec-recommender" in refusal(*ROLES)
