BEGIN TRANSACTION;
CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL, CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num));
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'study');
INSERT INTO "studies" VALUES(2,'study.rerun');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MINIMIZE',1,0);
INSERT INTO "study_directions" VALUES(2,'MINIMIZE',2,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_system_attributes" VALUES(1,1,'study:metric_names','["val/loss"]');
INSERT INTO "study_system_attributes" VALUES(2,2,'study:metric_names','["val/loss"]');
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_user_attributes" VALUES(1,1,'trialwatch:format','1');
INSERT INTO "study_user_attributes" VALUES(2,1,'trialwatch:seed','0');
INSERT INTO "study_user_attributes" VALUES(3,1,'trialwatch:launch:0','{"started": "2026-12-29 15:01:47.161157", "host": "host", "settings": {"command": ["python", "train.py", "{config}"], "config": "config.yaml", "resume": ["--resume"], "direction": "minimize", "metric": "val/loss", "name": "study", "trials": 3, "sampler": "auto", "pruner": "none", "nan": "prune", "enqueue": [{"lr": 0.5}, {"lr": 0.25}, {"lr": 0.125}], "seed": 0, "workers": 1, "ranks": 1, "max_failures": 5, "keep_best": 3, "output": "stored", "storage": "stored/study.db"}, "space": {"lr": {"type": "float", "low": 0.1, "high": 1.0}, "epochs": {"value": 4}, "api_key": {"value": "not-a-real-key-1"}}, "source": "96f7b4d7dd7ba339", "code": 3593664012, "versions": {"python": "3.11.7", "trialwatch": "0.1.0", "optuna": "5.1.0", "torch": "2.13.0+cpu", "numpy": "2.4.6"}}');
INSERT INTO "study_user_attributes" VALUES(4,2,'trialwatch:format','1');
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_heartbeats" VALUES(1,1,'2026-12-29 15:01:47.181');
INSERT INTO "trial_heartbeats" VALUES(2,2,'2026-12-29 15:01:47.271');
INSERT INTO "trial_heartbeats" VALUES(3,3,'2026-12-29 15:01:47.359');
INSERT INTO "trial_heartbeats" VALUES(4,4,'2026-12-29 15:01:55.432');
INSERT INTO "trial_heartbeats" VALUES(5,5,'2026-12-29 15:01:55.503');
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_intermediate_values" VALUES(1,1,0,1.5,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(2,1,1,1.25,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(3,1,2,1.125,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(4,1,3,1.0625,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(5,2,0,1.25,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(6,2,1,1.125,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(7,2,2,1.0625,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(8,2,3,1.03125,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(9,3,0,1.125,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(10,3,1,1.0625,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(11,4,0,1.25,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(12,4,1,1.125,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(13,4,2,1.0625,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(14,4,3,1.03125,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(15,5,0,1.25,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(16,5,1,1.125,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(17,5,2,1.0625,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(18,5,3,1.03125,'FINITE');
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'lr',0.5,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 1.0, "log": false}}');
INSERT INTO "trial_params" VALUES(2,2,'lr',0.25,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 1.0, "log": false}}');
INSERT INTO "trial_params" VALUES(3,3,'lr',0.125,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 1.0, "log": false}}');
INSERT INTO "trial_params" VALUES(4,4,'lr',0.25,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 1.0, "log": false}}');
INSERT INTO "trial_params" VALUES(5,5,'lr',0.25,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 1.0, "log": false}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_system_attributes" VALUES(1,1,'fixed_params','{"lr": 0.5}');
INSERT INTO "trial_system_attributes" VALUES(2,2,'fixed_params','{"lr": 0.25}');
INSERT INTO "trial_system_attributes" VALUES(3,3,'fixed_params','{"lr": 0.125}');
INSERT INTO "trial_system_attributes" VALUES(4,1,'trialwatch:lease','{"worker": "e09f2f93de6f", "launch": "afb0154a1adf", "machine": "host/d862281b", "pid": 9594, "born": 1213.33, "seconds": 60.0, "attempt": 1}');
INSERT INTO "trial_system_attributes" VALUES(5,1,'trialwatch:seed','2103545064');
INSERT INTO "trial_system_attributes" VALUES(6,1,'trialwatch:params','{"lr": 0.5, "epochs": 4, "api_key": "not-a-real-key-1"}');
INSERT INTO "trial_system_attributes" VALUES(7,1,'trialwatch:seconds','0.08494956800018372');
INSERT INTO "trial_system_attributes" VALUES(8,1,'trialwatch:pace','[null, null]');
INSERT INTO "trial_system_attributes" VALUES(9,1,'artifacts:f5ac943b-e889-38d3-f8c9-3489130a8271','"{\"artifact_id\": \"f5ac943b-e889-38d3-f8c9-3489130a8271\", \"filename\": \"curves.svg\", \"mimetype\": \"image/svg+xml\", \"encoding\": null}"');
INSERT INTO "trial_system_attributes" VALUES(10,1,'artifacts:0058624e-4afe-67e3-cae3-ead53627b6a0','"{\"artifact_id\": \"0058624e-4afe-67e3-cae3-ead53627b6a0\", \"filename\": \"history.csv\", \"mimetype\": \"text/csv\", \"encoding\": null}"');
INSERT INTO "trial_system_attributes" VALUES(11,2,'trialwatch:lease','{"worker": "e09f2f93de6f", "launch": "afb0154a1adf", "machine": "host/d862281b", "pid": 9594, "born": 1213.33, "seconds": 60.0, "attempt": 1}');
INSERT INTO "trial_system_attributes" VALUES(12,2,'trialwatch:seed','1649511855');
INSERT INTO "trial_system_attributes" VALUES(13,2,'trialwatch:params','{"lr": 0.25, "epochs": 4, "api_key": "not-a-real-key-1"}');
INSERT INTO "trial_system_attributes" VALUES(14,2,'trialwatch:seconds','0.08288826900002277');
INSERT INTO "trial_system_attributes" VALUES(15,2,'trialwatch:pace','[null, null]');
INSERT INTO "trial_system_attributes" VALUES(16,2,'artifacts:a3f9ea9d-f856-25fa-ba8d-db1e7670f19e','"{\"artifact_id\": \"a3f9ea9d-f856-25fa-ba8d-db1e7670f19e\", \"filename\": \"curves.svg\", \"mimetype\": \"image/svg+xml\", \"encoding\": null}"');
INSERT INTO "trial_system_attributes" VALUES(17,2,'artifacts:b056b1b6-c908-1547-7ecf-eaae17186ec1','"{\"artifact_id\": \"b056b1b6-c908-1547-7ecf-eaae17186ec1\", \"filename\": \"history.csv\", \"mimetype\": \"text/csv\", \"encoding\": null}"');
INSERT INTO "trial_system_attributes" VALUES(18,3,'trialwatch:lease','{"worker": "e09f2f93de6f", "launch": "afb0154a1adf", "machine": "host/d862281b", "pid": 9594, "born": 1213.33, "seconds": 60.0, "attempt": 1}');
INSERT INTO "trial_system_attributes" VALUES(19,3,'trialwatch:seed','124365826');
INSERT INTO "trial_system_attributes" VALUES(20,3,'trialwatch:params','{"lr": 0.125, "epochs": 4, "api_key": "not-a-real-key-1"}');
INSERT INTO "trial_system_attributes" VALUES(21,3,'trialwatch:seconds','0.05558124599997427');
INSERT INTO "trial_system_attributes" VALUES(22,3,'trialwatch:pace','[null, null]');
INSERT INTO "trial_system_attributes" VALUES(23,4,'trialwatch:rerun','{"uid": "0001-c8fe7f1a", "repeat": 0, "constants": {}, "seconds": null, "params": {"lr": 0.25, "epochs": 4, "api_key": "not-a-real-key-1"}}');
INSERT INTO "trial_system_attributes" VALUES(24,5,'trialwatch:rerun','{"uid": "0001-c8fe7f1a", "repeat": 1, "constants": {}, "seconds": null, "params": {"lr": 0.25, "epochs": 4, "api_key": "not-a-real-key-1"}}');
INSERT INTO "trial_system_attributes" VALUES(25,4,'trialwatch:lease','{"worker": "a043bc2bad23", "launch": "58130dd1ea05", "machine": "host/d862281b", "pid": 9622, "born": 1222.34, "seconds": 60.0, "attempt": 1}');
INSERT INTO "trial_system_attributes" VALUES(26,4,'trialwatch:seed','1715355503');
INSERT INTO "trial_system_attributes" VALUES(27,4,'trialwatch:params','{"lr": 0.25, "epochs": 4, "api_key": "not-a-real-key-1"}');
INSERT INTO "trial_system_attributes" VALUES(28,4,'trialwatch:seconds','0.06674016400006622');
INSERT INTO "trial_system_attributes" VALUES(29,4,'trialwatch:pace','[null, null]');
INSERT INTO "trial_system_attributes" VALUES(30,4,'artifacts:329138df-29bd-df55-c59f-56912097948e','"{\"artifact_id\": \"329138df-29bd-df55-c59f-56912097948e\", \"filename\": \"curves.svg\", \"mimetype\": \"image/svg+xml\", \"encoding\": null}"');
INSERT INTO "trial_system_attributes" VALUES(31,4,'artifacts:c3c75626-cc39-b5e4-7c09-0d5c4525d3ac','"{\"artifact_id\": \"c3c75626-cc39-b5e4-7c09-0d5c4525d3ac\", \"filename\": \"history.csv\", \"mimetype\": \"text/csv\", \"encoding\": null}"');
INSERT INTO "trial_system_attributes" VALUES(32,5,'trialwatch:lease','{"worker": "a043bc2bad23", "launch": "58130dd1ea05", "machine": "host/d862281b", "pid": 9622, "born": 1222.34, "seconds": 60.0, "attempt": 1}');
INSERT INTO "trial_system_attributes" VALUES(33,5,'trialwatch:seed','77121219');
INSERT INTO "trial_system_attributes" VALUES(34,5,'trialwatch:params','{"lr": 0.25, "epochs": 4, "api_key": "not-a-real-key-1"}');
INSERT INTO "trial_system_attributes" VALUES(35,5,'trialwatch:seconds','0.06211506600016037');
INSERT INTO "trial_system_attributes" VALUES(36,5,'trialwatch:pace','[null, null]');
INSERT INTO "trial_system_attributes" VALUES(37,5,'artifacts:7e860e6d-7fb8-2d55-0dd0-d4ae60f70448','"{\"artifact_id\": \"7e860e6d-7fb8-2d55-0dd0-d4ae60f70448\", \"filename\": \"curves.svg\", \"mimetype\": \"image/svg+xml\", \"encoding\": null}"');
INSERT INTO "trial_system_attributes" VALUES(38,5,'artifacts:0ed82326-8ac5-53c2-341d-e627a89d2c10','"{\"artifact_id\": \"0ed82326-8ac5-53c2-341d-e627a89d2c10\", \"filename\": \"history.csv\", \"mimetype\": \"text/csv\", \"encoding\": null}"');
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'uid','"0000-a3dde9a6"');
INSERT INTO "trial_user_attributes" VALUES(2,1,'epochs','4');
INSERT INTO "trial_user_attributes" VALUES(3,1,'best/val/loss','1.0625');
INSERT INTO "trial_user_attributes" VALUES(4,1,'best_epoch/val/loss','3');
INSERT INTO "trial_user_attributes" VALUES(5,1,'at_best/val/loss','1.0625');
INSERT INTO "trial_user_attributes" VALUES(6,2,'uid','"0001-c8fe7f1a"');
INSERT INTO "trial_user_attributes" VALUES(7,2,'epochs','4');
INSERT INTO "trial_user_attributes" VALUES(8,2,'best/val/loss','1.03125');
INSERT INTO "trial_user_attributes" VALUES(9,2,'best_epoch/val/loss','3');
INSERT INTO "trial_user_attributes" VALUES(10,2,'at_best/val/loss','1.03125');
INSERT INTO "trial_user_attributes" VALUES(11,3,'uid','"0002-6fc39916"');
INSERT INTO "trial_user_attributes" VALUES(12,3,'epochs','2');
INSERT INTO "trial_user_attributes" VALUES(13,3,'best/val/loss','1.0625');
INSERT INTO "trial_user_attributes" VALUES(14,3,'best_epoch/val/loss','1');
INSERT INTO "trial_user_attributes" VALUES(15,3,'at_best/val/loss','1.0625');
INSERT INTO "trial_user_attributes" VALUES(16,4,'rerun_of','"0001-c8fe7f1a"');
INSERT INTO "trial_user_attributes" VALUES(17,5,'rerun_of','"0001-c8fe7f1a"');
INSERT INTO "trial_user_attributes" VALUES(18,4,'uid','"0000-a03cfe4d"');
INSERT INTO "trial_user_attributes" VALUES(19,4,'epochs','4');
INSERT INTO "trial_user_attributes" VALUES(20,4,'best/val/loss','1.03125');
INSERT INTO "trial_user_attributes" VALUES(21,4,'best_epoch/val/loss','3');
INSERT INTO "trial_user_attributes" VALUES(22,4,'at_best/val/loss','1.03125');
INSERT INTO "trial_user_attributes" VALUES(23,5,'uid','"0001-93fe0280"');
INSERT INTO "trial_user_attributes" VALUES(24,5,'epochs','4');
INSERT INTO "trial_user_attributes" VALUES(25,5,'best/val/loss','1.03125');
INSERT INTO "trial_user_attributes" VALUES(26,5,'best_epoch/val/loss','3');
INSERT INTO "trial_user_attributes" VALUES(27,5,'at_best/val/loss','1.03125');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,1.0625,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,1.03125,'FINITE');
INSERT INTO "trial_values" VALUES(3,4,0,1.03125,'FINITE');
INSERT INTO "trial_values" VALUES(4,5,0,1.03125,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2026-12-29 15:01:47.180281','2026-12-29 15:01:47.268319');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2026-12-29 15:01:47.271249','2026-12-29 15:01:47.356619');
INSERT INTO "trials" VALUES(3,2,1,'RUNNING','2026-12-29 15:01:47.359270',NULL);
INSERT INTO "trials" VALUES(4,0,2,'COMPLETE','2026-12-29 15:01:55.431457','2026-12-29 15:01:55.500359');
INSERT INTO "trials" VALUES(5,1,2,'COMPLETE','2026-12-29 15:01:55.503082','2026-12-29 15:01:55.567216');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
