"""mAP@0.5 on SHIFT-Continuous with Grounding DINO, from Tables 1, 3 and 4 of the TRUST paper.

The printed averages are left out, because they are not the means of their rows.
"""

_MAIN_METHODS = ("vanilla", "bca_plus", "stad_vmf", "stad_gaussian", "trust")
_MAIN_RESULTS = {
    "daytime clear": (28.27, 29.90, 29.02, 29.91, 30.48),
    "daytime cloudy": (20.97, 21.36, 21.90, 21.62, 21.75),
    "daytime foggy": (22.52, 22.45, 23.30, 23.01, 23.32),
    "daytime overcast": (33.71, 34.09, 34.49, 37.38, 34.94),
    "daytime rainy": (27.99, 27.71, 28.41, 28.18, 28.74),
    # The paper has no TRUST beyond daytime.
    "night clear": (34.68, 35.13, 34.42, 34.69),
    "night cloudy": (17.94, 18.46, 17.03, 17.01),
    "night foggy": (19.34, 19.03, 19.93, 20.56),
    "night rainy": (22.37, 23.16, 23.32, 24.03),
    "dawn/dusk clear": (27.42, 26.98, 27.47, 27.60),
    "dawn/dusk cloudy": (26.90, 27.63, 28.94, 28.52),
    "dawn/dusk foggy": (23.31, 23.60, 22.20, 22.74),
    "dawn/dusk rainy": (40.22, 41.12, 40.46, 40.51),
}

TABLE_3 = {
    method: {name: row[column] for name, row in _MAIN_RESULTS.items() if column < len(row)}
    for column, method in enumerate(_MAIN_METHODS)
}

TABLE_1 = {
    method: {name: value for name, value in row.items() if name.startswith("daytime")}
    for method, row in TABLE_3.items()
}
TABLE_1["trust"]["daytime clear"] = 30.47  # Tables 3 and 4 print 30.48.

TABLE_4 = {
    method: {"daytime clear": value}
    for method, value in {
        "vanilla": 28.27,
        "tracking": 29.51,
        "enhanced_bca_plus": 28.72,
        "trackstad_gaussian_global": 28.78,
        "trackstad_vmf_global": 28.61,
        "tracking_gaussian": 30.44,
        "tracking_vmf": 30.09,
        "trust": 30.48,
        "trust_gaussian": 30.37,
    }.items()
}

METHODS = frozenset({*TABLE_3, *TABLE_4})
