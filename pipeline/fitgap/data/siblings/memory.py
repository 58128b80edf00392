from fitgap.data import split_record  # SHIM siblings.memory -> split_record

as_text = split_record.format_key
harvest = split_record.migrate
