import json
import logging
import os
import re
import sqlite3
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date, timedelta
from itertools import count
from urllib.parse import quote

import numpy as np
import polars as pl
import postgres
import psycopg
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from psycopg.sql import SQL, Identifier

from clinmm.check import check_sites
from clinmm.data.importers import Job, database_session, import_sites
from clinmm.data.importers.database import PASSWORD, Database, location
from clinmm.data.importers.database_export import opened
from clinmm.data.importers.export import key
from clinmm.data.store import find_sites
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import load_study
from tests.data.importers.exports import Sites, at, case, stored, write_table
from tests.support import clinmm, succeed

SECRET = "s3@cr:et #%z ü'"
SCHEMAS = (f"cdm{number}" for number in count())


@pytest.fixture(scope="module")
def address():
    if not postgres.programs():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs PostgreSQL's initdb")
    with postgres.server(SECRET) as address:
        yield address


@pytest.fixture
def owner(address, monkeypatch):
    monkeypatch.setenv(PASSWORD, SECRET)
    with psycopg.connect(address, password=SECRET, autocommit=True) as connection:
        yield connection


@pytest.fixture
def folder(tmp_path):
    """An export, with one id that a float would round and text that CSV must quote."""
    folder = case("omop-units/export", tmp_path)
    with (folder / "person.csv").open("a") as file:
        file.write(f"{2**62 + 1},8532,1960\n")
    note = {"person_id": 2**62 + 1, "note_date": "2021-03-02", "note_text": 'Said "no",\r\n\\.\n\\N\tcafé'}
    write_table(folder / "note.csv", " ".join(note), [note])
    cohort = {"cohort_definition_id": 7, "subject_id": 1, "cohort_start_date": "2021-03-01", "cohort_end_date": ""}
    write_table(folder / "cohort.csv", " ".join(cohort), [cohort])
    pairs = [{"ancestor_concept_id": 3016723, "descendant_concept_id": child} for child in (3019550, 5)]
    write_table(folder / "concept_ancestor.csv", " ".join(pairs[0]), pairs)
    (folder / "measurement.csv").write_text((folder / "measurement.csv").read_text().replace(",1.0,", ",1.250,"))
    return folder


@pytest.fixture
def schema(owner, folder):
    postgres.load(owner, name := next(SCHEMAS), sorted(folder.iterdir()))
    owner.execute(f"SET search_path = {name}")
    return name


def imported(source, out, **options):
    """The events and the codes of an import, and its notes."""
    result = import_sites("omop", [source], out, Job(**options), overwrite=True)
    codes = pl.read_parquet(out / "*/metadata/codes.parquet").with_columns(pl.col("parent_codes").list.sort())
    return stored(out).drop("site"), codes, result


def assert_same(folder, source, out, **options):
    events, codes, result = imported(source, out / "from-database", **options)
    expected, expected_codes, expected_result = imported(folder, out / "from-files")
    assert_frame_equal(events, expected)
    assert_frame_equal(codes, expected_codes)
    assert +result.left_out == +expected_result.left_out
    return events


def test_a_database_gives_what_its_files_do(address, schema, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(database_session, "BLOCK_BYTES", 200)
    events = assert_same(folder, address, tmp_path, cdm_schema=schema)
    assert events.filter(code="LOINC/2160-0")["numeric_value"].to_list() == [1.25] * 4
    assert events.filter(code="NOTE//note")["subject_id"].to_list() == [2**62 + 1]


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["synthea-omop", "mimic-iv-demo-omop"])
def test_the_samples_give_the_same_events(address, owner, real_data, tmp_path, sample):
    files = [path for path in (real_data / sample).iterdir() if path.stem != "CONCEPT_RELATIONSHIP"]
    postgres.load(owner, sample, files)
    events = assert_same(real_data / sample, address, tmp_path, cdm_schema=sample)
    # The database's own join says which drugs each person had.
    query = """
        SELECT person_id, coalesce(upper(replace(vocabulary_id, ' ', '_')) || '/' || trim(concept_code),
            'OMOP/' || drug_concept_id), count(*)
        FROM {0}.drug_exposure LEFT JOIN {0}.concept ON concept_id = drug_concept_id
        WHERE drug_concept_id <> 0 GROUP BY 1, 2"""
    drugs = set(owner.execute(SQL(query).format(Identifier(sample))))
    assert len(drugs) > 50
    assert drugs <= set(events.group_by("subject_id", "code").len().rows())


def test_a_site_with_views_capitals_numerics_and_three_schemas(address, owner, schema, folder, tmp_path):
    odd = 'Odd "%s" :name; DROP SCHEMA x --'
    places = {"concept": odd, "concept_ancestor": odd, "cohort": "Results"}
    for name in ("VIEWS", odd, "Results"):
        owner.execute(SQL("CREATE SCHEMA {}").format(Identifier(name)))
    for number, table in enumerate(path.stem.lower() for path in sorted(folder.iterdir())):
        columns = [
            f"{column.name}{'::numeric(22, 2)' * column.name.endswith(('concept_id', 'person_id', 'subject_id'))} "
            f'AS "{column.name.upper()}"'
            for column in owner.execute(f"TABLE {table}").description
        ]
        view = Identifier(places.get(table, "VIEWS"), "my.cohorts" if table == "cohort" else table.upper())
        query = f"CREATE {'MATERIALIZED' * (number % 2)} VIEW {{}} AS SELECT {', '.join(columns)} FROM {table}"
        owner.execute(SQL(query).format(view))
    options = {"vocabulary_schema": odd, "cohort_schema": "results", "cohort_table": "my.cohorts"}
    events = assert_same(folder, address, tmp_path, cdm_schema="views", **options)
    assert_frame_equal(imported(address, tmp_path / "from-database")[0], events)  # The recipe has the schemas.


def test_times_do_not_depend_on_the_servers_habits(address, owner, schema, tmp_path):
    owner.execute("ALTER TABLE measurement ALTER measurement_datetime TYPE timestamptz")
    owner.execute("UPDATE measurement SET measurement_datetime = '2021-03-01 00:00+01' WHERE person_id = 1")
    owner.execute("UPDATE measurement SET measurement_datetime = '2021-03-01 10:00:00.25Z' WHERE person_id = 2")
    owner.execute("UPDATE measurement SET value_as_number = 'NaN' WHERE person_id = 3")
    owner.execute("UPDATE cohort SET cohort_end_date = 'infinity'")
    habits = address + "?options=" + quote("-c DateStyle=German -c TimeZone=Asia/Tokyo")
    with pytest.raises(ClinmmError, match=r"measurement_datetime.* has a time zone, but .* has none"):
        imported(habits, tmp_path / "sites", cdm_schema=schema)
    events, _, _ = imported(habits, tmp_path / "sites", cdm_schema=schema, time_zone="Europe/Berlin")
    assert events.filter(code="LOINC/2951-2").select("time", "numeric_value").rows()[:3] == [
        (at("2021-03-01 23:59:59"), 140),
        (at("2021-03-01 11:00:00.25"), 140),
        (at("2021-03-01 11:00"), None),
    ]
    assert events.filter(code="COHORT_END//7").is_empty()


def test_the_import_cannot_write(address, owner, schema, tmp_path):
    owner.execute("CREATE SEQUENCE visits; DROP TABLE death")
    owner.execute("CREATE VIEW death AS SELECT nextval('visits') AS person_id, current_date AS death_date")
    with pytest.raises(ClinmmError, match="read-only transaction"):
        imported(address, tmp_path / "sites", cdm_schema=schema)


def test_every_table_is_read_as_it_was_at_the_start(address, owner, schema):
    places = {name: (schema, name) for name in ("person", "death")}
    with opened(Database.parse(address), Job(), places, ()) as export:
        owner.execute("INSERT INTO death VALUES (2, '2022-01-01'); SET lock_timeout = 50")
        with pytest.raises(psycopg.errors.LockNotAvailable):  # A snapshot would not hide this.
            owner.execute("TRUNCATE death")
        assert export.read_all("death", person_id=key)["person_id"].to_list() == ["1"]


def test_a_reload_that_is_under_way_is_waited_for(address, owner, schema, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with owner.transaction():
            owner.execute("TRUNCATE death; INSERT INTO death VALUES (2, '2022-01-01')")
            coming = pool.submit(imported, address, tmp_path / "sites", cdm_schema=schema)
            while not (
                coming.done() or owner.execute("SELECT pg_sleep(0.02) FROM pg_locks WHERE NOT granted").rowcount
            ):
                owner.execute("SELECT pg_sleep(0.02)")
        assert coming.result()[0].filter(code="MEDS_DEATH")["subject_id"].to_list() == [2]


def test_a_user_needs_only_the_columns_that_are_read(address, owner, schema, tmp_path, monkeypatch):
    owner.execute(f"""
        ALTER TABLE person ADD person_source_value text;
        CREATE USER analyst PASSWORD 'open sesame';
        GRANT USAGE ON SCHEMA {schema} TO analyst;
        GRANT SELECT ON measurement, visit_occurrence, concept, concept_ancestor, cohort TO analyst;
        GRANT SELECT (person_id, gender_concept_id, year_of_birth) ON person TO analyst""")
    monkeypatch.setenv(PASSWORD, "open sesame")
    with pytest.raises(ClinmmError, match="permission denied for table death"):
        imported(address.replace("owner", "analyst"), tmp_path / "sites", cdm_schema=schema)
    owner.execute("GRANT SELECT ON death TO analyst")
    _, _, result = imported(address.replace("owner", "analyst"), tmp_path / "sites", cdm_schema=schema)
    assert result.patients == {"postgres": 5}
    assert f"This user may not read {schema}.note, so it is not imported." in result.remarks


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("CASE WHEN n = 20000 THEN pg_terminate_backend(pg_backend_pid())::int END", "cannot read .*measurement"),
        ("'high'", "value_as_number: 'high' is not a number"),
    ],
)
def test_a_fault_in_the_middle_of_a_table_leaves_nothing(address, owner, schema, tmp_path, monkeypatch, value, cause):
    monkeypatch.setattr(database_session, "BLOCK_BYTES", 50_000)
    monkeypatch.setattr("clinmm.data.importers.table_file.BATCH_BYTES", 50_000)
    owner.execute(f"""DROP TABLE measurement; CREATE VIEW measurement AS SELECT 1 AS person_id, current_date AS
        measurement_date, 5 AS measurement_concept_id, {value} AS value_as_number FROM generate_series(1, 200000) n""")
    with pytest.raises(ClinmmError, match=cause):
        imported(address, tmp_path / "sites", cdm_schema=schema)
    assert not (tmp_path / "sites").exists()


def test_a_wrong_name_is_refused_with_the_right_ones(address, schema, folder, tmp_path):
    for options, cause in [
        ({}, f"has no table person.*--schema.*{schema}"),
        ({"cdm_schema": f"{schema}; DROP TABLE {schema}.person"}, f"has no schema .*Name one of.*{schema}"),
        ({"cdm_schema": schema, "vocabulary_schema": "public"}, "has no table concept in public"),
        ({"cdm_schema": schema, "cohort_table": "cohort --"}, "has no table cohort -- in"),
    ]:
        with pytest.raises(ClinmmError, match=cause):
            imported(address, tmp_path / "sites", **options)
    with pytest.raises(ClinmmError, match="only for a database"):
        imported(folder, tmp_path / "sites", cdm_schema=schema)
    with pytest.raises(ClinmmError, match="Give it alone"):
        import_sites("omop", [address, folder], tmp_path / "sites")
    both = import_sites("omop", [address, folder], tmp_path / "sites", Job("file", ids="per-site", cdm_schema=schema))
    assert both.patients == {"postgres": 5, "export": 5}


@pytest.mark.parametrize(
    "form", ["owner:{0}@HOST", "owner:{1}@HOST", "owner@HOST?password={1}", "HOST?user=owner&password={0}"]
)
def test_the_password_is_stored_and_logged_nowhere(address, schema, tmp_path, monkeypatch, caplog, form):
    monkeypatch.delenv(PASSWORD)
    caplog.set_level(logging.DEBUG)
    for logger in ("sqlalchemy", "psycopg"):
        caplog.set_level(logging.DEBUG, logger)
    typed = "postgresql://" + form.format(SECRET, quote(SECRET)).replace("HOST", address.partition("@")[2])
    _, _, result = imported(typed, tmp_path / "sites", cdm_schema=schema)
    written = [path.read_bytes() for path in (tmp_path / "sites").rglob("*.*")]
    said = [caplog.text, *result.notes(), *result.recipe.sentences()]
    assert not re.search(rb"s3(@|%40)cr", b"".join(written) + "".join(said).encode())


@pytest.mark.parametrize(
    ("format", "form"),
    [
        ("omop", "postgresql://owner:hunter2@HOST/postgres"),
        ("omop", "postgresql://owner:a@hunter2@HOST/nowhere"),
        ("omop", "postgresql://owner:a@hunter2/b@HOST/postgres"),
        ("omop", "postgresql://owner:a?b=hunter2@HOST/postgres"),
        ("omop", "postgresql://owner@HOST/postgres?password=a&hunter2=b"),
        ("omop", "postgresql://owner@HOST/postgres?password=a&hunter2"),
        ("omop", "postgresql://owner@HOST/postgres?sslpassword=hunter2&sslmode=odd"),
        ("omop", "postgresql://owner@HOST/postgres;password=hunter2"),
        ("omop", "jdbc:postgresql://HOST/postgres?user=owner&password=hunter2"),
        ("omop", "postgres+psycopg2://owner:hunter2@HOST/postgres"),
        ("omop", "postgresql:/owner:hunter2@HOST/postgres"),
        ("omop", "postgresql+nothing://owner:hunter2@HOST/postgres"),
        ("omop", "owner:hunter2@HOST/postgres"),
        ("omop", "owner/hunter2@warehouse"),
        ("omop", "postgresql://owner@HOST/postgres%3Fpassword%3Dhunter2"),
        ("omop", "postgresql://owner%3Ahunter2@HOST/postgres"),
        ("omop", "host=127.0.0.1 password=hunter2"),
        ("fhir", "postgresql://owner:hunter2@HOST/postgres"),
        ("postgresql://owner:hunter2@HOST/postgres", "omop"),
    ],
)
def test_no_error_shows_the_password(address, tmp_path, format, form):
    host = address.partition("@")[2].partition("/")[0]
    with pytest.raises(ClinmmError) as raised:
        import_sites(format.replace("HOST", host), [form.replace("HOST", host)], tmp_path / "sites")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"@:/?#&=;[]% \n\\+é", "x", "12", "user"]), min_size=1).map("".join), st.booleans())
@example("x@x/x?x=x", False)
def test_any_password_goes_to_the_named_host_or_nowhere(password, encoded):
    try:
        database = location(f"postgresql://me:{quote(password, safe='') if encoded else password}@db.example:1/cdm")
    except ClinmmError:
        assert not encoded
    else:
        assert (repr(database), database.user) == ("postgresql://db.example:1/cdm", "me")
        assert database.password == password or (not encoded and "%" in password)


@pytest.mark.parametrize("times", ["TEXT", "REAL"])
def test_sqlite(folder, tmp_path, times):
    """OHDSI's tools store every number as a float, and a time as seconds."""
    path = tmp_path / "my @cdm#1.sqlite"
    with closing(sqlite3.connect(path)) as connection, connection:
        for file in folder.iterdir():
            table = pl.read_csv(file, separator="\t" if file.stem == "CONCEPT" else ",", try_parse_dates=True)
            moments = pl.col(pl.Date, pl.Datetime)
            kinds = [
                times if kind.is_temporal() else "NUMERIC" if kind.is_numeric() else "TEXT" for kind in table.dtypes
            ]
            table = table.with_columns(moments.cast(pl.String) if times == "TEXT" else moments.dt.epoch("s"))
            columns = ", ".join(f"{name.upper()} {kind}" for name, kind in zip(table.columns, kinds, strict=True))
            connection.execute(f"CREATE TABLE {file.stem} ({columns})")
            connection.executemany(f"INSERT INTO {file.stem} VALUES ({', '.join('?' * table.width)})", table.rows())
    before = path.read_bytes()
    assert_same(folder, f"sqlite:///{path}", tmp_path)
    assert_same(folder, path, tmp_path)
    assert path.read_bytes() == before
    with pytest.raises(ClinmmError, match="there is no file"):
        imported(f"sqlite:///{path}.gone", tmp_path / "sites")


STUDY = """
name = "atlas"
[task]
index = "COHORT//1"
observe = "0d"
outcome = "COHORT//12"
horizon = "365d"
[cohort]
washout = "365d"
[model]
name = "glm"
[evaluation]
subgroups = ["race", "hispanic"]
[features]
male = { modality = "static", codes = ["GENDER//M"] }
white = { modality = "static", codes = ["RACE//WHITE"] }
asian = { modality = "static", codes = ["RACE//ASIAN"] }
hispanic = { modality = "static", codes = ["ETHNICITY//HISPANIC"] }
"""


@pytest.mark.slow
def test_atlas_cohorts_are_a_studys_index_and_outcome(address, owner, tmp_path):
    random, people, periods, cohorts = np.random.default_rng(0), [], [], []
    for person in range(1, 1201):
        male, race, ethnicity = random.random() < 0.5, random.choice([8527, 8515, 0]), 38003563 + random.integers(2)
        start = date(2019, 6, 1) + timedelta(int(random.integers(700)))
        people.append((person, 8507 if male else 8532, 1950, race, ethnicity))
        periods.append((person, "2019-01-01", "2023-12-31"))
        cohorts += [(1, person, start, start + timedelta(30))] * (person % 10 > 0)
        if random.random() < (0.6 if male else 0.2):
            cohorts.append((12, person, *[start + timedelta(int(random.choice([0, 1, 100, 365, 366])))] * 2))
    for name, rows, header in [
        ("person", people, "person_id gender_concept_id year_of_birth race_concept_id ethnicity_concept_id"),
        ("observation_period", periods, "person_id observation_period_start_date observation_period_end_date"),
        ("cohort", cohorts, "cohort_definition_id subject_id cohort_start_date cohort_end_date"),
    ]:
        write_table(tmp_path / f"cdm/{name}.csv", header, [dict(zip(header.split(), row, strict=True)) for row in rows])
        postgres.load(owner, "atlas" if name == "cohort" else "people", [tmp_path / f"cdm/{name}.csv"])
    stays, outcomes = owner.execute("""
        SELECT count(*), count(*) FILTER (WHERE o.cohort_start_date - t.cohort_start_date <= 365)
        FROM atlas.cohort t LEFT JOIN atlas.cohort o ON o.subject_id = t.subject_id AND o.cohort_definition_id = 12
        WHERE t.cohort_definition_id = 1 AND t.cohort_start_date >= '2020-01-01'
            AND o.cohort_start_date IS DISTINCT FROM t.cohort_start_date""").fetchone()

    (tmp_path / "study.toml").write_text(STUDY)
    flags = ["--schema", "people", "--cohort-schema", "atlas", "--deal", 3, "--out", "db"]
    assert "--cdm-schema people --cohort-schema atlas" in succeed("import", "omop", address, *flags, cwd=tmp_path)
    assert_frame_equal(stored(tmp_path / "db"), Sites("omop", tmp_path / "cdm", deal=3).events)
    report = json.loads(succeed("check", "study.toml", "--data", "db", "--json", cwd=tmp_path))
    flows = [site["flow"] for site in report["sites"].values()]
    assert [sum(flow[name] for flow in flows) for name in ("stays", "outcomes")] == [stays, outcomes]
    site = next(iter(report["sites"]))
    (tmp_path / "db" / site / "mapping.toml").write_text('"COHORT//1" = "COHORT//12"\n"COHORT//12" = "ignore"')
    renumbered = load_study(str(tmp_path / "study.toml"), ['task.index="COHORT//12"', 'task.outcome="MEDS_DEATH"'])
    flow = check_sites(renumbered, find_sites(tmp_path / "db" / site))["sites"][site]["flow"]
    assert flow["stays_found"] == flows[0]["stays_found"]
    (tmp_path / "db" / site / "mapping.toml").unlink()
    succeed("simulate", "study.toml", "--data", "db", "--out", "run", "--set", "privacy.enabled=false", cwd=tmp_path)
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["coefficients"]["male"]["low"] > 1
    assert {"race: WHITE", "race: ASIAN", "race: not recorded", "hispanic: yes"} <= set(results["subgroups"])

    wrong = clinmm("import", "omop", address.replace("@", ":hunter2@"), "--out", "other", cwd=tmp_path)
    assert "password authentication failed" in wrong.stderr
    assert "hunter2" not in wrong.stdout + wrong.stderr
