from fitgap.data.sources import user_images  # SHIM own -> sources.inspect, sources.read_collection

opened = user_images.open_source
chosen = user_images.select_entries
decoded = user_images.decode
