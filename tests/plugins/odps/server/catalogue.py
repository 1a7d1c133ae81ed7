"""The service's front: tables, partitions and DDL."""

import json
import re
from xml.etree import ElementTree
from xml.sax.saxutils import escape, quoteattr

import pyarrow as pa
from plugins.odps.server.store import CREATED, Refusal, Reply, Table, arrow_type, levels, top_level

_CREATE = re.compile(
    r"CREATE TABLE IF NOT EXISTS `(\w+)` \((.*?)\)(?: PARTITIONED BY \((.*)\))?(?: LIFECYCLE (\d+))?;"
)
_ADD = re.compile(r"ALTER TABLE `(\w+)` ADD IF NOT EXISTS PARTITION \((.*)\);")


def describe(service, request, table):
    spec = request.query.get("partition")
    if "partitions" in request.query:
        wanted = levels(spec)
        found = "".join(_partition(each) for each in table.parts if each[: len(wanted)] == wanted)
        return Reply(f"<Partitions><Marker/>{found}</Partitions>")
    if spec:
        table.rows(spec)
        times = {"createTime": CREATED, "lastModifiedTime": table.changed.get(levels(spec), CREATED)}
        return Reply(_partition(levels(spec), f"<Schema>{escape(json.dumps(times))}</Schema>"))
    name, definition = request.path.rpartition("/")[2], escape(json.dumps(table.definition()))
    head = f"<Name>{name}</Name><Type>{table.kind}</Type>"
    return Reply(f'<Table>{head}<Schema format="Json">{definition}</Schema></Table>')


def _partition(partition, details=""):
    columns = "".join(f"<Column Name={quoteattr(key)} Value={quoteattr(value)}/>" for key, value in partition)
    return f"<Partition>{columns}{details}</Partition>"


def ddl(service, request, project):
    job = ElementTree.fromstring(request.body)
    properties = {each.findtext("Name"): each.findtext("Value") for each in job.iter("Property")}
    hints, statement = json.loads(properties["settings"]), job.findtext(".//Query")
    schema = hints.get("odps.default.schema", "default")
    if match := _CREATE.fullmatch(statement):
        if hints.get("odps.sql.type.system.odps2") != "true":
            raise Refusal(400, "SemanticAnalysisException", "the newer types are not switched on")
        columns, keys = (_declarations(text) for text in match.group(2, 3))
        table = Table(pa.schema({name: arrow_type(kind) for name, kind in columns.items()}), keys)
        table.lifecycle = match[4] and int(match[4])
        table.parts = {} if keys else {(): table.schema.empty_table()}
        service.tables.setdefault((project, schema, match[1]), table)
    elif match := _ADD.fullmatch(statement):
        table = service.tables[project, schema, match[1]]
        table.parts.setdefault(levels(match[2]), table.schema.empty_table())
    else:
        raise Refusal(400, "ParseError", statement)
    return Reply(status=201, headers={"Location": f"{service.endpoint}{request.path}/1"})


def _declarations(text):
    return dict(re.fullmatch(r"`(\w+)` (.+)", each).groups() for each in top_level(text)) if text else {}


def instance(service, request):
    task = '<Task Type="SQL"><Name>ddl</Name><Status>Success</Status></Task>'
    headers = {"x-odps-start-time": "Thu, 01 Jan 2026 00:00:00 GMT"}
    return Reply(f"<Instance><Status>Terminated</Status><Tasks>{task}</Tasks></Instance>", headers=headers)


def tunnel_address(service, request):
    return Reply(service.endpoint.removeprefix("http://"))


def credentials(service, request):
    keys = {"AccessKeyId": service.KEY_ID, "AccessKeySecret": service.SECRET, "SecurityToken": service.TOKEN}
    return Reply({"Code": "Success", "Expiration": "2099-01-01T00:00:00Z", **keys})
