BEGIN TRANSACTION;
CREATE TABLE application_versions (
    version_id TEXT NOT NULL PRIMARY KEY,
    version_name TEXT NOT NULL UNIQUE,
    version_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL);
INSERT INTO "application_versions" VALUES('5265c3ef-14fb-4e2d-8c7a-ee16311e5b6d','1',1798884704000,1798884704000,'warmloop');
CREATE TABLE dbos_migrations (version INTEGER NOT NULL PRIMARY KEY);
INSERT INTO "dbos_migrations" VALUES(142);
CREATE TABLE "durable_object_state" (
    "application_name" TEXT NOT NULL,
    "object_name" TEXT NOT NULL,
    "object_id" TEXT NOT NULL,
    "key" TEXT NOT NULL,
    "value" TEXT NOT NULL,
    "serialization" TEXT,
    "updated_at" INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY ("application_name", "object_name", "object_id", "key")
);
CREATE TABLE "external_objects" (
    "object_key" TEXT NOT NULL,
    "store_id" TEXT NOT NULL,
    "workflow_uuid" TEXT NOT NULL,
    "created_at" INTEGER NOT NULL,
    PRIMARY KEY ("store_id", "object_key")
);
CREATE TABLE notifications (
    message_uuid TEXT NOT NULL DEFAULT (hex(randomblob(16))) PRIMARY KEY,
    destination_uuid TEXT NOT NULL,
    topic TEXT,
    message TEXT NOT NULL,
    created_at_epoch_ms INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000), "serialization" TEXT DEFAULT NULL, "consumed" BOOLEAN NOT NULL DEFAULT FALSE, consumed_by_function_id INTEGER,
    FOREIGN KEY (destination_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE "operation_outputs" (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    function_name TEXT NOT NULL DEFAULT '',
    output TEXT,
    error TEXT,
    child_workflow_id TEXT,
    started_at_epoch_ms INTEGER,
    completed_at_epoch_ms INTEGER,
    serialization TEXT,
    application_name TEXT DEFAULT NULL,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY (workflow_uuid, function_id)
);
CREATE TABLE queues (
    queue_id TEXT PRIMARY KEY DEFAULT (hex(randomblob(16))),
    name TEXT NOT NULL UNIQUE,
    concurrency INTEGER,
    worker_concurrency INTEGER,
    rate_limit_max INTEGER,
    rate_limit_period_sec REAL,
    priority_enabled BOOLEAN NOT NULL DEFAULT FALSE,
    partition_queue BOOLEAN NOT NULL DEFAULT FALSE,
    polling_interval_sec REAL NOT NULL DEFAULT 1.0,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL, "partition_concurrency" INTEGER DEFAULT NULL, "partition_worker_concurrency" INTEGER DEFAULT NULL, "partition_rate_limit_max" INTEGER DEFAULT NULL, "partition_rate_limit_period_sec" REAL DEFAULT NULL);
INSERT INTO "queues" VALUES('3757C752C7A069B6D16C4DD2D2F31C6F','warmloop',NULL,100,NULL,NULL,1,0,0.25,1798884704000,1798884704148,'warmloop',NULL,NULL,NULL,NULL);
CREATE TABLE streams (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    "offset" INTEGER NOT NULL, function_id INTEGER NOT NULL DEFAULT 0, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key, "offset"),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE warmloop_conversations (
	id TEXT NOT NULL, 
	owner TEXT NOT NULL, 
	name TEXT NOT NULL, 
	head TEXT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	PRIMARY KEY (id), 
	UNIQUE (owner, name)
);
INSERT INTO "warmloop_conversations" VALUES('done~1eb01cef1c6b4048','38e0b9de817f645c4bec37c0d4a3e58baecccb040f5718dc069a72c7385a0bed','done','{"format":"warmloop.conversation","version":1,"id":"done~1eb01cef1c6b4048","entries":[]}',1.79888470471400761601e+09);
INSERT INTO "warmloop_conversations" VALUES('waiting~c18a10f1855b474c','38e0b9de817f645c4bec37c0d4a3e58baecccb040f5718dc069a72c7385a0bed','waiting','{"format":"warmloop.conversation","version":1,"id":"waiting~c18a10f1855b474c","entries":[]}',1.79888470496401643751e+09);
INSERT INTO "warmloop_conversations" VALUES('killed~86cf6a27d1024a38','38e0b9de817f645c4bec37c0d4a3e58baecccb040f5718dc069a72c7385a0bed','killed','{"format":"warmloop.conversation","version":1,"id":"killed~86cf6a27d1024a38","entries":[]}',1.79888470511299967762e+09);
CREATE TABLE warmloop_entries (
	conversation TEXT NOT NULL, 
	position INTEGER NOT NULL, 
	entry TEXT NOT NULL, 
	PRIMARY KEY (conversation, position)
);
INSERT INTO "warmloop_entries" VALUES('done~1eb01cef1c6b4048',0,'{"type":"prompt","content":[{"type":"text","text":"hello"}],"background":""}');
INSERT INTO "warmloop_entries" VALUES('done~1eb01cef1c6b4048',1,'{"type":"prefix","model":"claude-sonnet-5-6","system":"You run a shop.","directory":"","delivery":"eager","tools":[{"name":"read_result","description":"Read more of a tool result that was cut short, or find text in it.","input_schema":{"type":"object","properties":{"id":{"type":"string"},"offset":{"type":"integer","description":"The character to start from"},"find":{"type":"string"}},"required":["id"]}},{"name":"charge","description":"Take money.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}},{"name":"fetch","description":"Fetch a record.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}},{"name":"wire","description":"Send money.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}},{"name":"leak","description":"Fail.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}},{"name":"crash","description":"End the process.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}}],"pinned":{"charge":"charge","fetch":"fetch","wire":"wire","leak":"leak","crash":"crash"},"settings":{},"wanted":"eager","tools_digest":"1838b710a3b7f517","reason":null}');
INSERT INTO "warmloop_entries" VALUES('done~1eb01cef1c6b4048',2,'{"type":"options","ttl":"5m","fields":{"max_tokens":16000}}');
INSERT INTO "warmloop_entries" VALUES('done~1eb01cef1c6b4048',3,'{"type":"reply","message":{"id":"msg_emub2b945ee64b6168e","type":"message","role":"assistant","model":"claude-sonnet-5-6","content":[{"type":"thinking","thinking":"Let me work out what to do next.","signature":"sig_emud04db68c829911e2"},{"type":"text","text":"You said: hello"}],"stop_reason":"end_turn","stop_sequence":null,"stop_details":null,"usage":{"input_tokens":0,"cache_creation_input_tokens":818,"cache_read_input_tokens":0,"output_tokens":19,"cache_creation":{"ephemeral_5m_input_tokens":818,"ephemeral_1h_input_tokens":0},"service_tier":"standard"}},"bill":{"at":1798884704.895447,"usage":{"input_tokens":0,"cache_read_input_tokens":0,"cache_creation_input_tokens":818,"output_tokens":19,"cache_creation_1h_input_tokens":0,"web_search_requests":0},"cost":0.002235,"estimated_tokens":543,"cache":{"outcome":"cold","cause":"first_use","detail":"No earlier request had left this prefix in the cache.","expected_tokens":0,"read_tokens":0,"written_tokens":818,"lost":0.0,"kept_tokens":818,"kept_seconds":300},"model":"claude-sonnet-5-6","catalog_tokens":399,"own_prices":[]},"unfinished":[],"found":[]}');
INSERT INTO "warmloop_entries" VALUES('waiting~c18a10f1855b474c',0,'{"type":"prompt","content":[{"type":"text","text":"wire"}],"background":""}');
INSERT INTO "warmloop_entries" VALUES('waiting~c18a10f1855b474c',1,'{"type":"prefix","model":"claude-sonnet-5-6","system":"You run a shop.","directory":"","delivery":"eager","tools":[{"name":"read_result","description":"Read more of a tool result that was cut short, or find text in it.","input_schema":{"type":"object","properties":{"id":{"type":"string"},"offset":{"type":"integer","description":"The character to start from"},"find":{"type":"string"}},"required":["id"]}},{"name":"charge","description":"Take money.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}},{"name":"fetch","description":"Fetch a record.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}},{"name":"wire","description":"Send money.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}},{"name":"leak","description":"Fail.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}},{"name":"crash","description":"End the process.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}}],"pinned":{"charge":"charge","fetch":"fetch","wire":"wire","leak":"leak","crash":"crash"},"settings":{},"wanted":"eager","tools_digest":"1838b710a3b7f517","reason":null}');
INSERT INTO "warmloop_entries" VALUES('waiting~c18a10f1855b474c',2,'{"type":"options","ttl":"5m","fields":{"max_tokens":16000}}');
INSERT INTO "warmloop_entries" VALUES('waiting~c18a10f1855b474c',3,'{"type":"reply","message":{"id":"msg_emuc536d1e3e7a1617c","type":"message","role":"assistant","model":"claude-sonnet-5-6","content":[{"type":"thinking","thinking":"Let me work out what to do next.","signature":"sig_emu43923859be8f3c64"},{"type":"tool_use","id":"toolu_emuda9589945a1f369f","name":"wire","input":{"plan":"wire","step":0},"caller":{"type":"direct"}}],"stop_reason":"tool_use","stop_sequence":null,"stop_details":null,"usage":{"input_tokens":0,"cache_creation_input_tokens":5,"cache_read_input_tokens":813,"output_tokens":23,"cache_creation":{"ephemeral_5m_input_tokens":5,"ephemeral_1h_input_tokens":0},"service_tier":"standard"}},"bill":{"at":1798884705.0373144,"usage":{"input_tokens":0,"cache_read_input_tokens":813,"cache_creation_input_tokens":5,"output_tokens":23,"cache_creation_1h_input_tokens":0,"web_search_requests":0},"cost":0.0003238,"estimated_tokens":543,"cache":{"outcome":"hit","cause":null,"detail":"","expected_tokens":0,"read_tokens":813,"written_tokens":5,"lost":0.0,"kept_tokens":818,"kept_seconds":300},"model":"claude-sonnet-5-6","catalog_tokens":399,"own_prices":[]},"unfinished":[],"found":[]}');
INSERT INTO "warmloop_entries" VALUES('waiting~c18a10f1855b474c',4,'{"type":"approval_request","call_id":"toolu_emuda9589945a1f369f","tool":"wire","arguments":{"plan":"wire","step":0}}');
INSERT INTO "warmloop_entries" VALUES('killed~86cf6a27d1024a38',0,'{"type":"prompt","content":[{"type":"text","text":"fetch"}],"background":""}');
INSERT INTO "warmloop_entries" VALUES('killed~86cf6a27d1024a38',1,'{"type":"prefix","model":"claude-sonnet-5-6","system":"You run a shop.","directory":"","delivery":"eager","tools":[{"name":"read_result","description":"Read more of a tool result that was cut short, or find text in it.","input_schema":{"type":"object","properties":{"id":{"type":"string"},"offset":{"type":"integer","description":"The character to start from"},"find":{"type":"string"}},"required":["id"]}},{"name":"charge","description":"Take money.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}},{"name":"fetch","description":"Fetch a record.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}},{"name":"wire","description":"Send money.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}},{"name":"leak","description":"Fail.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}},{"name":"crash","description":"End the process.","input_schema":{"additionalProperties":false,"properties":{"plan":{"type":"string"},"step":{"type":"integer"}},"required":["plan","step"],"type":"object"}}],"pinned":{"charge":"charge","fetch":"fetch","wire":"wire","leak":"leak","crash":"crash"},"settings":{},"wanted":"eager","tools_digest":"1838b710a3b7f517","reason":null}');
INSERT INTO "warmloop_entries" VALUES('killed~86cf6a27d1024a38',2,'{"type":"options","ttl":"5m","fields":{"max_tokens":16000}}');
INSERT INTO "warmloop_entries" VALUES('killed~86cf6a27d1024a38',3,'{"type":"reply","message":{"id":"msg_emu0deca3e0bea283be","type":"message","role":"assistant","model":"claude-sonnet-5-6","content":[{"type":"thinking","thinking":"Let me work out what to do next.","signature":"sig_emud7eb7f6ed8579134"},{"type":"tool_use","id":"toolu_emud34ff4dbcfd4cce3","name":"fetch","input":{"plan":"fetch","step":0},"caller":{"type":"direct"}}],"stop_reason":"tool_use","stop_sequence":null,"stop_details":null,"usage":{"input_tokens":0,"cache_creation_input_tokens":5,"cache_read_input_tokens":813,"output_tokens":23,"cache_creation":{"ephemeral_5m_input_tokens":5,"ephemeral_1h_input_tokens":0},"service_tier":"standard"}},"bill":{"at":1798884705.2060442,"usage":{"input_tokens":0,"cache_read_input_tokens":813,"cache_creation_input_tokens":5,"output_tokens":23,"cache_creation_1h_input_tokens":0,"web_search_requests":0},"cost":0.0003238,"estimated_tokens":543,"cache":{"outcome":"hit","cause":null,"detail":"","expected_tokens":0,"read_tokens":813,"written_tokens":5,"lost":0.0,"kept_tokens":818,"kept_seconds":300},"model":"claude-sonnet-5-6","catalog_tokens":399,"own_prices":[]},"unfinished":[],"found":[]}');
INSERT INTO "warmloop_entries" VALUES('killed~86cf6a27d1024a38',4,'{"type":"start","call_id":"toolu_emud34ff4dbcfd4cce3","tool":"fetch","arguments":{"plan":"fetch","step":0}}');
CREATE TABLE warmloop_events (
	run TEXT NOT NULL, 
	number INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	data TEXT NOT NULL, 
	PRIMARY KEY (run, number)
);
INSERT INTO "warmloop_events" VALUES('run_29c65ede83374a7abeda98ee1846c27e',1,'run_started','{"attempt":1}');
INSERT INTO "warmloop_events" VALUES('run_29c65ede83374a7abeda98ee1846c27e',2,'thinking_delta','{"text":"Let me work out what to "}');
INSERT INTO "warmloop_events" VALUES('run_29c65ede83374a7abeda98ee1846c27e',3,'thinking_delta','{"text":"do next."}');
INSERT INTO "warmloop_events" VALUES('run_29c65ede83374a7abeda98ee1846c27e',4,'text_delta','{"text":"You said: hello"}');
INSERT INTO "warmloop_events" VALUES('run_29c65ede83374a7abeda98ee1846c27e',5,'turn_finished','{"stop_reason":"end_turn","usage":{"input_tokens":0,"cache_read_input_tokens":0,"cache_creation_input_tokens":818,"output_tokens":19,"cache_creation_1h_input_tokens":0,"web_search_requests":0},"cost":0.002235,"cache":{"outcome":"cold","cause":"first_use","detail":"No earlier request had left this prefix in the cache.","expected_tokens":0,"read_tokens":0,"written_tokens":818,"lost":0.0,"kept_tokens":818,"kept_seconds":300}}');
INSERT INTO "warmloop_events" VALUES('run_29c65ede83374a7abeda98ee1846c27e',6,'run_finished','{"id":"run_29c65ede83374a7abeda98ee1846c27e","conversation_id":"done","status":"completed","text":"You said: hello","usage":{"input_tokens":0,"cache_read_input_tokens":0,"cache_creation_input_tokens":818,"output_tokens":19,"cache_creation_1h_input_tokens":0,"web_search_requests":0},"cost":0.002235,"pending":[],"error":null,"attempts":1,"created_at":"2027-01-02T10:11:44.729015Z"}');
INSERT INTO "warmloop_events" VALUES('run_91d2ad863d8145039d4779470ce1da95',1,'run_started','{"attempt":1}');
INSERT INTO "warmloop_events" VALUES('run_91d2ad863d8145039d4779470ce1da95',2,'thinking_delta','{"text":"Let me work out what to "}');
INSERT INTO "warmloop_events" VALUES('run_91d2ad863d8145039d4779470ce1da95',3,'thinking_delta','{"text":"do next."}');
INSERT INTO "warmloop_events" VALUES('run_91d2ad863d8145039d4779470ce1da95',4,'turn_finished','{"stop_reason":"tool_use","usage":{"input_tokens":0,"cache_read_input_tokens":813,"cache_creation_input_tokens":5,"output_tokens":23,"cache_creation_1h_input_tokens":0,"web_search_requests":0},"cost":0.0003238,"cache":{"outcome":"hit","cause":null,"detail":"","expected_tokens":0,"read_tokens":813,"written_tokens":5,"lost":0.0,"kept_tokens":818,"kept_seconds":300}}');
INSERT INTO "warmloop_events" VALUES('run_91d2ad863d8145039d4779470ce1da95',5,'run_paused','{"id":"run_91d2ad863d8145039d4779470ce1da95","conversation_id":"waiting","status":"approval_required","text":"","usage":{"input_tokens":0,"cache_read_input_tokens":813,"cache_creation_input_tokens":5,"output_tokens":23,"cache_creation_1h_input_tokens":0,"web_search_requests":0},"cost":0.0003238,"pending":[{"id":"toolu_emuda9589945a1f369f","tool":"wire","arguments":{"plan":"wire","step":0}}],"error":null,"attempts":1,"created_at":"2027-01-02T10:11:44.964982Z"}');
INSERT INTO "warmloop_events" VALUES('run_3df2e5afe78b4734bed15ec039627ff7',1,'run_started','{"attempt":1}');
INSERT INTO "warmloop_events" VALUES('run_3df2e5afe78b4734bed15ec039627ff7',2,'thinking_delta','{"text":"Let me work out what to "}');
INSERT INTO "warmloop_events" VALUES('run_3df2e5afe78b4734bed15ec039627ff7',3,'thinking_delta','{"text":"do next."}');
INSERT INTO "warmloop_events" VALUES('run_3df2e5afe78b4734bed15ec039627ff7',4,'turn_finished','{"stop_reason":"tool_use","usage":{"input_tokens":0,"cache_read_input_tokens":813,"cache_creation_input_tokens":5,"output_tokens":23,"cache_creation_1h_input_tokens":0,"web_search_requests":0},"cost":0.0003238,"cache":{"outcome":"hit","cause":null,"detail":"","expected_tokens":0,"read_tokens":813,"written_tokens":5,"lost":0.0,"kept_tokens":818,"kept_seconds":300}}');
CREATE TABLE warmloop_ledger (
	owner TEXT NOT NULL, 
	period INTEGER NOT NULL, 
	shard INTEGER NOT NULL, 
	input_tokens BIGINT NOT NULL, 
	cache_read_input_tokens BIGINT NOT NULL, 
	cache_creation_input_tokens BIGINT NOT NULL, 
	output_tokens BIGINT NOT NULL, 
	cache_creation_1h_input_tokens BIGINT NOT NULL, 
	web_search_requests BIGINT NOT NULL, 
	cost DOUBLE NOT NULL, 
	unpriced_requests INTEGER NOT NULL, 
	PRIMARY KEY (owner, period, shard)
);
INSERT INTO "warmloop_ledger" VALUES('38e0b9de817f645c4bec37c0d4a3e58baecccb040f5718dc069a72c7385a0bed',1998760,0,0,1626,828,65,0,0,0.0028826,0);
CREATE TABLE warmloop_runs (
	id TEXT NOT NULL, 
	conversation TEXT NOT NULL, 
	position INTEGER NOT NULL, 
	status TEXT NOT NULL, 
	principal TEXT NOT NULL, 
	trace TEXT NOT NULL, 
	idempotency_key TEXT, 
	request_digest TEXT NOT NULL, 
	job TEXT, 
	cancelling BOOLEAN NOT NULL, 
	attempts INTEGER NOT NULL, 
	crashes INTEGER NOT NULL, 
	stalls INTEGER NOT NULL, 
	log_length INTEGER NOT NULL, 
	last_event INTEGER NOT NULL, 
	usage TEXT NOT NULL, 
	cost DOUBLE, 
	seconds DOUBLE NOT NULL, 
	ending TEXT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	waiting_since DOUBLE, 
	events_expire_at DOUBLE, 
	input TEXT, owner TEXT DEFAULT '' NOT NULL, priority INTEGER, 
	PRIMARY KEY (id), 
	UNIQUE (conversation, position), 
	UNIQUE (idempotency_key), 
	UNIQUE (job)
);
INSERT INTO "warmloop_runs" VALUES('run_29c65ede83374a7abeda98ee1846c27e','done~1eb01cef1c6b4048',1,'completed','null','{}','35171dcb45c728c5c97220c8a889443ad11e81e869a90c0b5e5ef49d1baca26a','9181288437441c82',NULL,0,1,0,0,4,6,'{"input_tokens":0,"cache_read_input_tokens":0,"cache_creation_input_tokens":818,"output_tokens":19,"cache_creation_1h_input_tokens":0,"web_search_requests":0}',0.002235,0.0,'{"status":"completed","text":"You said: hello","pending":[],"error":null}',1.79888470472901463507e+09,NULL,1.79897110492700195317e+09,NULL,'38e0b9de817f645c4bec37c0d4a3e58baecccb040f5718dc069a72c7385a0bed',NULL);
INSERT INTO "warmloop_runs" VALUES('run_91d2ad863d8145039d4779470ce1da95','waiting~c18a10f1855b474c',1,'approval_required','null','{}',NULL,'9cc4e0cb043b40db',NULL,0,1,0,0,5,5,'{"input_tokens":0,"cache_read_input_tokens":813,"cache_creation_input_tokens":5,"output_tokens":23,"cache_creation_1h_input_tokens":0,"web_search_requests":0}',0.0003238,0.0,'{"status":"approval_required","text":"","pending":[{"id":"toolu_emuda9589945a1f369f","tool":"wire","arguments":{"plan":"wire","step":0}}],"error":null}',1.79888470496498203282e+09,NULL,NULL,NULL,'38e0b9de817f645c4bec37c0d4a3e58baecccb040f5718dc069a72c7385a0bed',NULL);
INSERT INTO "warmloop_runs" VALUES('run_3df2e5afe78b4734bed15ec039627ff7','killed~86cf6a27d1024a38',1,'running','null','{}',NULL,'fc37b51c08fe2916','killed~86cf6a27d1024a38/66c0e56c17e54be8b47e65f4d5516b6e',0,1,0,0,5,4,'{"input_tokens":0,"cache_read_input_tokens":813,"cache_creation_input_tokens":5,"output_tokens":23,"cache_creation_1h_input_tokens":0,"web_search_requests":0}',0.0003238,0.0,'{}',1.79888470511501121526e+09,1.79888470511501121526e+09,NULL,NULL,'38e0b9de817f645c4bec37c0d4a3e58baecccb040f5718dc069a72c7385a0bed',NULL);
INSERT INTO "warmloop_runs" VALUES('run_3da39473b56343bb9a41ef84c557e168','killed~86cf6a27d1024a38',2,'queued','null','{}',NULL,'7aec51f549cde8f3',NULL,0,0,0,0,0,0,'{"input_tokens":0,"cache_read_input_tokens":0,"cache_creation_input_tokens":0,"output_tokens":0,"cache_creation_1h_input_tokens":0,"web_search_requests":0}',0.0,0.0,'{}',1.79888470515798044209e+09,NULL,NULL,'{"content":"next"}','38e0b9de817f645c4bec37c0d4a3e58baecccb040f5718dc069a72c7385a0bed',NULL);
CREATE TABLE warmloop_steers (
	run TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	number INTEGER NOT NULL, 
	request_digest TEXT NOT NULL, 
	entry TEXT, 
	PRIMARY KEY (run, "key")
);
INSERT INTO "warmloop_steers" VALUES('run_3df2e5afe78b4734bed15ec039627ff7','key',0,'1c93c1565fd31d6c','{"type":"steer","content":[{"type":"text","text":"steered"}],"key":"key"}');
CREATE TABLE warmloop_version (
	version INTEGER NOT NULL, 
	PRIMARY KEY (version)
);
INSERT INTO "warmloop_version" VALUES(2);
CREATE TABLE warmloop_workers (
	id TEXT NOT NULL, 
	seen_at DOUBLE NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "warmloop_workers" VALUES('228cecd971294422a2e90e879aad96b0',1.79888470416699790951e+09);
CREATE TABLE workflow_events (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_events_history (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, function_id, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid)
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_input (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    inputs TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_input" VALUES('done~1eb01cef1c6b4048/c86136964bac4d60a88f1bcd2045a975','{"namedArgs":{},"positionalArgs":[]}',1798884704000);
INSERT INTO "workflow_input" VALUES('waiting~c18a10f1855b474c/42b9038ac2dc412dbfc954318d49f144','{"namedArgs":{},"positionalArgs":[]}',1798884704000);
INSERT INTO "workflow_input" VALUES('killed~86cf6a27d1024a38/66c0e56c17e54be8b47e65f4d5516b6e','{"namedArgs":{},"positionalArgs":[]}',1798884705000);
CREATE TABLE workflow_output (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    output TEXT,
    error TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_output" VALUES('done~1eb01cef1c6b4048/c86136964bac4d60a88f1bcd2045a975','null',NULL,1798884704000);
INSERT INTO "workflow_output" VALUES('waiting~c18a10f1855b474c/42b9038ac2dc412dbfc954318d49f144','null',NULL,1798884705000);
CREATE TABLE workflow_schedules (
    schedule_id TEXT PRIMARY KEY,
    schedule_name TEXT NOT NULL UNIQUE,
    workflow_name TEXT NOT NULL,
    workflow_class_name TEXT,
    schedule TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'ACTIVE',
    context TEXT NOT NULL
, "last_fired_at" TEXT DEFAULT NULL, "automatic_backfill" BOOLEAN NOT NULL DEFAULT FALSE, "cron_timezone" TEXT DEFAULT NULL, "queue_name" TEXT DEFAULT NULL, "application_name" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL, "queue_partition_key" TEXT DEFAULT NULL);
CREATE TABLE workflow_status (
    workflow_uuid TEXT PRIMARY KEY,
    status TEXT,
    name TEXT,
    authenticated_user TEXT,
    assumed_role TEXT,
    authenticated_roles TEXT,
    request TEXT,
    output TEXT,
    error TEXT,
    executor_id TEXT,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    application_version TEXT,
    application_id TEXT,
    class_name TEXT DEFAULT NULL,
    config_name TEXT DEFAULT NULL,
    recovery_attempts INTEGER DEFAULT 0,
    queue_name TEXT,
    workflow_timeout_ms INTEGER,
    workflow_deadline_epoch_ms INTEGER,
    inputs TEXT,
    started_at_epoch_ms INTEGER,
    deduplication_id TEXT,
    priority INTEGER NOT NULL DEFAULT 0
, queue_partition_key TEXT, forked_from TEXT, "owner_xid" TEXT DEFAULT NULL, "parent_workflow_id" TEXT DEFAULT NULL, "serialization" TEXT DEFAULT NULL, "delay_until_epoch_ms" BIGINT DEFAULT NULL, "was_forked_from" BOOLEAN NOT NULL DEFAULT FALSE, "rate_limited" BOOLEAN NOT NULL DEFAULT FALSE, "completed_at" BIGINT, "attributes" TEXT, "schedule_name" TEXT, "debounce_deadline_epoch_ms" BIGINT DEFAULT NULL, "is_debounced" BOOLEAN NOT NULL DEFAULT FALSE, "application_name" TEXT DEFAULT NULL, "creator_xid" TEXT DEFAULT NULL, "suspend_key" TEXT DEFAULT NULL, "archive_pending" BOOLEAN DEFAULT NULL, "result_waiter_ids" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL);
INSERT INTO "workflow_status" VALUES('done~1eb01cef1c6b4048/c86136964bac4d60a88f1bcd2045a975','SUCCESS','warmloop',NULL,NULL,NULL,NULL,NULL,NULL,'228cecd971294422a2e90e879aad96b0',1798884704000,1798884704000,'1',NULL,NULL,NULL,1,'warmloop',NULL,NULL,NULL,1798884704000,NULL,2,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798884704000,'null',NULL,NULL,0,'warmloop','f2791ec8-bb5f-47e4-ac11-bc00e90b727f',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('waiting~c18a10f1855b474c/42b9038ac2dc412dbfc954318d49f144','SUCCESS','warmloop',NULL,NULL,NULL,NULL,NULL,NULL,'228cecd971294422a2e90e879aad96b0',1798884704000,1798884705000,'1',NULL,NULL,NULL,1,'warmloop',NULL,NULL,NULL,1798884704000,NULL,2,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798884705000,'null',NULL,NULL,0,'warmloop','c4a67a35-ee42-4bd4-ae8a-5b97c4155a13',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('killed~86cf6a27d1024a38/66c0e56c17e54be8b47e65f4d5516b6e','PENDING','warmloop',NULL,NULL,NULL,NULL,NULL,NULL,'228cecd971294422a2e90e879aad96b0',1798884705000,1798884705000,'1',NULL,NULL,NULL,1,'warmloop',NULL,NULL,NULL,1798884705000,NULL,2,NULL,NULL,'d455b39a-1f74-44b0-93b8-26a7ffddb84c',NULL,'portable_json',NULL,0,0,NULL,'null',NULL,NULL,0,'warmloop','ab74bbbd-813e-4e7e-b4f7-fec6265eb19d',NULL,NULL,NULL,NULL,NULL);
CREATE INDEX warmloop_runs_by_wait ON warmloop_runs (waiting_since);
CREATE INDEX warmloop_runs_by_status ON warmloop_runs (status, conversation);
CREATE INDEX warmloop_runs_by_expiry ON warmloop_runs (events_expire_at);
CREATE INDEX workflow_status_created_at_index ON workflow_status (created_at);
CREATE INDEX idx_workflow_topic ON notifications (destination_uuid, topic);
CREATE INDEX "idx_workflow_status_delayed" ON "workflow_status" ("delay_until_epoch_ms") WHERE status = 'DELAYED';
CREATE INDEX "idx_workflow_status_forked_from" ON "workflow_status" ("forked_from") WHERE "forked_from" IS NOT NULL;
CREATE INDEX "idx_workflow_status_parent_workflow_id" ON "workflow_status" ("parent_workflow_id") WHERE "parent_workflow_id" IS NOT NULL;
CREATE UNIQUE INDEX "uq_workflow_status_dedup_id" ON "workflow_status" ("queue_name", "deduplication_id") WHERE "deduplication_id" IS NOT NULL;
CREATE INDEX "idx_workflow_status_pending" ON "workflow_status" ("created_at") WHERE "status" = 'PENDING';
CREATE INDEX "idx_workflow_status_failed" ON "workflow_status" ("status", "created_at") WHERE "status" IN ('ERROR', 'CANCELLED', 'MAX_RECOVERY_ATTEMPTS_EXCEEDED');
CREATE INDEX "idx_workflow_status_rate_limited" ON "workflow_status" ("queue_name", "started_at_epoch_ms") WHERE "rate_limited" = TRUE;
CREATE INDEX "idx_workflow_status_completed_at" ON "workflow_status" ("completed_at") WHERE "completed_at" IS NOT NULL;
CREATE INDEX "idx_workflow_status_started_at" ON "workflow_status" ("started_at_epoch_ms") WHERE "started_at_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_workflow_status_schedule_name" ON "workflow_status" ("schedule_name") WHERE "schedule_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_owner_version"
    ON application_versions ("application_name", "version_name")
    WHERE "application_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_unclaimed_version"
    ON application_versions ("version_name")
    WHERE "application_name" IS NULL;
CREATE INDEX idx_workflow_input_retention
    ON workflow_input (retention_timestamp);
CREATE INDEX idx_workflow_output_retention
    ON workflow_output (retention_timestamp);
CREATE INDEX idx_operation_outputs_retention
    ON operation_outputs (retention_timestamp);
CREATE INDEX "idx_workflow_status_in_flight_v2" ON "workflow_status" ("queue_name", "status", "priority", "created_at", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING');
CREATE INDEX "idx_workflow_status_partition_dequeue_v3" ON "workflow_status" ("queue_name", "status", "queue_partition_key", "priority", "created_at", "workflow_uuid", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING') AND "queue_partition_key" IS NOT NULL;
CREATE INDEX "idx_operation_outputs_completed_at_function_name_v2" ON "operation_outputs" ("completed_at_epoch_ms", "function_name", "application_name");
CREATE INDEX "idx_application_versions_timestamp" ON "application_versions" ("version_timestamp" DESC);
CREATE INDEX "idx_application_versions_owner_timestamp" ON "application_versions" ("application_name", "version_timestamp" DESC);
CREATE INDEX "idx_workflow_status_suspended" ON "workflow_status" ("delay_until_epoch_ms") WHERE "status" = 'SUSPENDED';
CREATE INDEX "idx_workflow_status_deadline_v2" ON "workflow_status" ("workflow_deadline_epoch_ms") WHERE "status" IN ('ENQUEUED', 'PENDING', 'DELAYED', 'SUSPENDED') AND "workflow_deadline_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_external_objects_store_created_at" ON "external_objects" ("store_id", "created_at");
CREATE INDEX "idx_workflow_status_archive_pending" ON "workflow_status" ("application_name", "completed_at", "workflow_uuid") WHERE "archive_pending" IS TRUE;
CREATE INDEX "idx_workflow_status_object" ON "workflow_status" ("object_name", "created_at", "application_name") WHERE "object_name" IS NOT NULL;
CREATE INDEX "idx_workflow_status_object_id" ON "workflow_status" ("object_id", "created_at", "application_name") WHERE "object_id" IS NOT NULL;
CREATE INDEX warmloop_runs_by_priority ON warmloop_runs (priority) WHERE priority IS NOT NULL;
CREATE INDEX warmloop_runs_by_owner ON warmloop_runs (status, owner, priority);
CREATE INDEX warmloop_paused_runs ON warmloop_runs (id) WHERE status = 'approval_required';
COMMIT;
