"""Values that earlier releases gave a name."""

import re

START = "from fitgap.tracking.stream import main; main()"
HEADER = re.compile(r'(?:^|[,;\t])[ "]*path[ "]*(?:$|[,;\t])', re.IGNORECASE)
