"""Writes dates in eight formats with their ISO form: train.csv, dev.csv and test.csv. No date is in two files."""

import csv
import datetime
import random

FORMATS = [
    "{d.day} {d:%B %Y}",
    "{d:%B} {d.day}, {d:%Y}",
    "{d:%b} {d.day} {d:%Y}",
    "{d:%d.%m.%Y}",
    "{d.month}/{d.day}/{d:%Y}",
    "{d:%A}, {d.day} {d:%B %Y}",
    "{d:%d-%b-%Y}",
    "{d:%Y/%m/%d}",
]

random.seed(0)
days = [datetime.date(1950, 1, 1) + datetime.timedelta(n) for n in random.sample(range(29220), 3500)]
for name, part in (("train", days[:2000]), ("dev", days[2000:2500]), ("test", days[2500:])):
    with open(f"{name}.csv", "w", newline="") as file:
        csv.writer(file).writerows([("input", "output"), *((random.choice(FORMATS).format(d=d), d) for d in part)])
