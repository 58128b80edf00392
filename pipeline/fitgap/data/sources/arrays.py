from fitgap.data.sources import containers  # SHIM arrays -> containers

stack_of = containers.as_image_stack
label_names = containers.label_names
