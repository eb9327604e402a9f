"""Pascal VOC: an XML file for each image, as Roboflow, CVAT and labelImg export it."""

from pathlib import Path

from trust_jax.data import text
from trust_jax.data.formats.parsed_file import ParsedFile
from trust_jax.data.labels.table import AnnotatedImage, Annotation, Labels, Role, class_name


def read_labels(source: ParsedFile) -> dict[str, Labels] | None:
    files = source.files("*.xml", "[Aa]nnotations/**/*.xml", "*/*.xml")
    if (ParsedFile(files[0]) if files else source).xml.tag != "annotation":
        return None
    return {"": Labels.from_images([], list(map(_image, files or [source.path])))}


def _image(path: Path) -> AnnotatedImage:
    root, annotations = ParsedFile(path).xml, []
    with text.expecting("Pascal VOC XML", path):
        for entry in root.findall("object"):
            corners = {corner.tag: corner.text or "" for corner in entry.iterfind("bndbox/*")}
            x0, y0, x1, y1 = (float(corners[key]) for key in ("xmin", "ymin", "xmax", "ymax"))
            name = class_name(entry.findtext("name"), str(path))
            is_difficult = entry.findtext("difficult", "").strip() == "1"
            role = Role.DISTRACTOR if is_difficult else Role.OBJECT
            box = x0 - 1, y0 - 1, x1, y1  # Pixels count from 1, and both corners are inside.
            annotations.append(Annotation(str(path), 0, name, box, None, role))
        width, height = (float(root.findtext(f"size/{key}") or 0) for key in ("width", "height"))
    return AnnotatedImage(path.stem, (width, height), annotations)
