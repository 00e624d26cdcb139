"""Draws the times of the server workloads as bars, in SVG."""

COLOURS = {"paramd": "#2563c9", "floor": "#c3c9d2"}
PEER = "#d08a3e"
PANEL, LABEL, BAR, ROW = 250, 80, 120, 20


def draw(times):
    """`times` is by transport, workload and contender, in ms. Each panel has its own scale."""
    parts, top = [], 8
    for title, workloads in times.items():
        parts.append(
            f'<text x="12" y="{top + 16}" font-weight="bold" font-size="14">{title}, ms a step</text>'
        )
        for column, (workload, bars) in enumerate(workloads.items()):
            left = 12 + column * PANEL
            parts.append(
                f'<text x="{left + LABEL}" y="{top + 40}" font-weight="bold">{workload}</text>'
            )
            for row, (name, ms) in enumerate(bars.items()):
                y, width = top + 48 + row * ROW, max(BAR * ms / max(bars.values()), 1)
                colour = COLOURS.get(name, PEER)
                parts += [
                    f'<text x="{left + LABEL - 6}" y="{y + 12}" text-anchor="end">{name}</text>',
                    f'<rect x="{left + LABEL}" y="{y}" width="{width:.1f}" height="15" fill="{colour}"/>',
                    f'<text x="{left + LABEL + width + 4:.1f}" y="{y + 12}">{ms:.3g}</text>',
                ]
        top += 60 + ROW * max(map(len, workloads.values()))
    size = f'width="{16 + PANEL * max(map(len, times.values()))}" height="{top}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
