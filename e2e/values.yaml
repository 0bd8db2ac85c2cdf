# The chart's values in the test cluster.
image: {repository: localhost/vramshare, tag: dev, pullPolicy: Never}
driverRoot: /run/nvidia/driver
driverSpec: /run/nvidia/driver/cdi.json
# The tests that need it switch it on.
controller: {enabled: false}
