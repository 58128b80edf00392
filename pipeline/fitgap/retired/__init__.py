"""Names of earlier releases that fitgap no longer uses, built on those that replaced them."""
