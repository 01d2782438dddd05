BEGIN TRANSACTION;
CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL, CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num));
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'study');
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
INSERT INTO "study_system_attributes" VALUES(2,1,'dashboard:3:note_ver','1');
INSERT INTO "study_system_attributes" VALUES(3,1,'dashboard:3:note_str:0','"~~~text\ntrial 2 trains epoch 0\nTraceback (most recent call last):\n  File \"train.py\", line 19, in train\n    raise ValueError(\"too fast\")\nValueError: too fast\n~~~"');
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
INSERT INTO "study_user_attributes" VALUES(3,1,'trialwatch:launch:0','{"started": "2026-12-25 14:46:56.015203", "host": "host", "settings": {"objective": "train.py:train", "direction": "minimize", "metric": "val/loss", "name": "study", "trials": 3, "sampler": "tpe", "pruner": "auto", "enqueue": [{"lr": 0.0625, "layers": [8]}, {"lr": 0.0625, "layers": [8, 8]}, {"lr": 1.0, "layers": [8]}, {"lr": 0.125, "layers": [8]}], "seed": 0, "workers": 1, "ranks": 1, "max_failures": 5, "checkpoint_every": 1, "keep_best": 3, "output": "stored", "storage": "stored/study.db"}, "space": {"lr": {"type": "float", "low": 0.01, "high": 1.0, "log": true}, "layers": {"choices": [[8], [8, 8]]}, "epochs": {"value": 4}}, "source": "8654343300b89707", "versions": {"python": "3.11.7", "trialwatch": "0.1.0", "optuna": "5.1.0", "torch": "2.13.0+cpu", "numpy": "2.4.6"}}');
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_heartbeats" VALUES(1,1,'2026-12-25 14:46:56.064');
INSERT INTO "trial_heartbeats" VALUES(2,2,'2026-12-25 14:46:57.965');
INSERT INTO "trial_heartbeats" VALUES(3,3,'2026-12-25 14:46:57.997');
INSERT INTO "trial_heartbeats" VALUES(4,4,'2026-12-25 14:46:58.226');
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
INSERT INTO "trial_intermediate_values" VALUES(1,1,0,1.0,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(2,1,1,0.765625,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(3,1,2,0.494384765625,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(4,1,3,2.80155181884765625e-01,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(5,2,0,11.0,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(6,2,1,10.765625,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(7,4,0,1.0,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(8,4,1,0.5625,'FINITE');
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
INSERT INTO "trial_params" VALUES(1,1,'lr',0.0625,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.01, "high": 1.0, "log": true}}');
INSERT INTO "trial_params" VALUES(2,1,'layers',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["[8]", "[8, 8]"]}}');
INSERT INTO "trial_params" VALUES(3,2,'lr',0.0625,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.01, "high": 1.0, "log": true}}');
INSERT INTO "trial_params" VALUES(4,2,'layers',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["[8]", "[8, 8]"]}}');
INSERT INTO "trial_params" VALUES(5,3,'lr',1.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.01, "high": 1.0, "log": true}}');
INSERT INTO "trial_params" VALUES(6,3,'layers',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["[8]", "[8, 8]"]}}');
INSERT INTO "trial_params" VALUES(7,4,'lr',0.125,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.01, "high": 1.0, "log": true}}');
INSERT INTO "trial_params" VALUES(8,4,'layers',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["[8]", "[8, 8]"]}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_system_attributes" VALUES(1,1,'fixed_params','{"lr": 0.0625, "layers": "[8]"}');
INSERT INTO "trial_system_attributes" VALUES(2,2,'fixed_params','{"lr": 0.0625, "layers": "[8, 8]"}');
INSERT INTO "trial_system_attributes" VALUES(3,3,'fixed_params','{"lr": 1.0, "layers": "[8]"}');
INSERT INTO "trial_system_attributes" VALUES(4,4,'fixed_params','{"lr": 0.125, "layers": "[8]"}');
INSERT INTO "trial_system_attributes" VALUES(5,1,'trialwatch:lease','{"worker": "a22c664d59d1", "launch": "5d24428abf7b", "machine": "host/d862281b", "pid": 8100, "born": 2976.09, "seconds": 60.0, "attempt": 1}');
INSERT INTO "trial_system_attributes" VALUES(6,1,'trialwatch:seed','2103545064');
INSERT INTO "trial_system_attributes" VALUES(7,1,'trialwatch:params','{"lr": 0.0625, "layers": [8], "epochs": 4}');
INSERT INTO "trial_system_attributes" VALUES(8,1,'trialwatch:pace','[4, 1227.6702132915482]');
INSERT INTO "trial_system_attributes" VALUES(9,1,'trialwatch:last_step','3');
INSERT INTO "trial_system_attributes" VALUES(10,1,'artifacts:46e1efa5-286f-2d0c-90bb-feffe23cb4cf','"{\"artifact_id\": \"46e1efa5-286f-2d0c-90bb-feffe23cb4cf\", \"filename\": \"curves.svg\", \"mimetype\": \"image/svg+xml\", \"encoding\": null}"');
INSERT INTO "trial_system_attributes" VALUES(11,1,'artifacts:0411c03e-a256-dc37-0682-d92715252c2a','"{\"artifact_id\": \"0411c03e-a256-dc37-0682-d92715252c2a\", \"filename\": \"history.csv\", \"mimetype\": \"text/csv\", \"encoding\": null}"');
INSERT INTO "trial_system_attributes" VALUES(12,2,'trialwatch:lease','{"worker": "a22c664d59d1", "launch": "5d24428abf7b", "machine": "host/d862281b", "pid": 8100, "born": 2976.09, "seconds": 60.0, "attempt": 1}');
INSERT INTO "trial_system_attributes" VALUES(13,2,'trialwatch:seed','1649511855');
INSERT INTO "trial_system_attributes" VALUES(14,2,'trialwatch:params','{"lr": 0.0625, "layers": [8, 8], "epochs": 4}');
INSERT INTO "trial_system_attributes" VALUES(15,2,'trialwatch:pace','[4, 1420.2386856775624]');
INSERT INTO "trial_system_attributes" VALUES(16,2,'trialwatch:last_step','3');
INSERT INTO "trial_system_attributes" VALUES(17,2,'artifacts:3d4de08c-2d82-9b3b-e446-8d31fca161b6','"{\"artifact_id\": \"3d4de08c-2d82-9b3b-e446-8d31fca161b6\", \"filename\": \"curves.svg\", \"mimetype\": \"image/svg+xml\", \"encoding\": null}"');
INSERT INTO "trial_system_attributes" VALUES(18,2,'artifacts:b01551df-a6d5-5501-6058-9fdc54982cbf','"{\"artifact_id\": \"b01551df-a6d5-5501-6058-9fdc54982cbf\", \"filename\": \"history.csv\", \"mimetype\": \"text/csv\", \"encoding\": null}"');
INSERT INTO "trial_system_attributes" VALUES(19,3,'trialwatch:lease','{"worker": "a22c664d59d1", "launch": "5d24428abf7b", "machine": "host/d862281b", "pid": 8100, "born": 2976.09, "seconds": 60.0, "attempt": 1}');
INSERT INTO "trial_system_attributes" VALUES(20,3,'trialwatch:seed','124365826');
INSERT INTO "trial_system_attributes" VALUES(21,3,'trialwatch:params','{"lr": 1.0, "layers": [8], "epochs": 4}');
INSERT INTO "trial_system_attributes" VALUES(22,3,'artifacts:37473475-6a3d-f3bd-84b8-52b6473a601d','"{\"artifact_id\": \"37473475-6a3d-f3bd-84b8-52b6473a601d\", \"filename\": \"output.log\", \"mimetype\": \"text/plain\", \"encoding\": null}"');
INSERT INTO "trial_system_attributes" VALUES(23,4,'trialwatch:lease','{"worker": "a22c664d59d1", "launch": "5d24428abf7b", "machine": "host/d862281b", "pid": 8100, "born": 2976.09, "seconds": 60.0, "attempt": 1}');
INSERT INTO "trial_system_attributes" VALUES(24,4,'trialwatch:seed','1014387549');
INSERT INTO "trial_system_attributes" VALUES(25,4,'trialwatch:params','{"lr": 0.125, "layers": [8], "epochs": 4}');
INSERT INTO "trial_system_attributes" VALUES(26,4,'trialwatch:pace','[4, 1044.6886460948779]');
INSERT INTO "trial_system_attributes" VALUES(27,4,'trialwatch:last_step','3');
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'uid','"0000-9a051d09"');
INSERT INTO "trial_user_attributes" VALUES(2,1,'epochs','4');
INSERT INTO "trial_user_attributes" VALUES(3,1,'best/val/loss','0.2801551818847656');
INSERT INTO "trial_user_attributes" VALUES(4,1,'best_epoch/val/loss','3');
INSERT INTO "trial_user_attributes" VALUES(5,1,'at_best/train/loss','0.2801551818847656');
INSERT INTO "trial_user_attributes" VALUES(6,1,'at_best/val/loss','0.2801551818847656');
INSERT INTO "trial_user_attributes" VALUES(7,2,'uid','"0001-1aa35aa0"');
INSERT INTO "trial_user_attributes" VALUES(8,2,'epochs','2');
INSERT INTO "trial_user_attributes" VALUES(9,2,'best/val/loss','10.765625');
INSERT INTO "trial_user_attributes" VALUES(10,2,'best_epoch/val/loss','1');
INSERT INTO "trial_user_attributes" VALUES(11,2,'at_best/train/loss','0.765625');
INSERT INTO "trial_user_attributes" VALUES(12,2,'at_best/val/loss','10.765625');
INSERT INTO "trial_user_attributes" VALUES(13,2,'reason','"pruned"');
INSERT INTO "trial_user_attributes" VALUES(14,3,'uid','"0002-7b5ba6fd"');
INSERT INTO "trial_user_attributes" VALUES(15,3,'reason','"ValueError: too fast"');
INSERT INTO "trial_user_attributes" VALUES(16,4,'uid','"0003-f522d2ee"');
INSERT INTO "trial_user_attributes" VALUES(17,4,'epochs','2');
INSERT INTO "trial_user_attributes" VALUES(18,4,'best/val/loss','0.5625');
INSERT INTO "trial_user_attributes" VALUES(19,4,'best_epoch/val/loss','1');
INSERT INTO "trial_user_attributes" VALUES(20,4,'at_best/train/loss','0.5625');
INSERT INTO "trial_user_attributes" VALUES(21,4,'at_best/val/loss','0.5625');
INSERT INTO "trial_user_attributes" VALUES(22,4,'mine','1');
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
INSERT INTO "trial_values" VALUES(1,1,0,2.80155181884765625e-01,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,10.765625,'FINITE');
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
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2026-12-25 14:46:56.055774','2026-12-25 14:46:57.947665');
INSERT INTO "trials" VALUES(2,1,1,'PRUNED','2026-12-25 14:46:57.964907','2026-12-25 14:46:57.982474');
INSERT INTO "trials" VALUES(3,2,1,'FAIL','2026-12-25 14:46:57.997015','2026-12-25 14:46:58.003604');
INSERT INTO "trials" VALUES(4,3,1,'RUNNING','2026-12-25 14:46:58.225470',NULL);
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
