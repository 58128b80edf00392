from fitgap.data.dataset import thumbnail_cautions  # SHIM thumbnails -> dataset

cautions = thumbnail_cautions
