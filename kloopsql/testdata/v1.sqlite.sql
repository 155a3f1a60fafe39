CREATE TABLE IF NOT EXISTS "kloop_offsets" (
  group_id TEXT NOT NULL,
  topic VARCHAR(249) NOT NULL,
  partition_id INTEGER NOT NULL,
  next_offset BIGINT NOT NULL DEFAULT -1,
  leader_epoch INTEGER NOT NULL DEFAULT -1,
  topic_id VARCHAR(22) NOT NULL DEFAULT '',
  fence BIGINT NOT NULL DEFAULT 1,
  format_version INTEGER NOT NULL DEFAULT 1,
  PRIMARY KEY (group_id, topic, partition_id)
)
