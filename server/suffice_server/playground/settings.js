// Builds a policy's form from its JSON schema. An empty field keeps the server's default.

function createInput(property) {
  if (property.enum) {
    const select = document.createElement("select");
    select.append(...property.enum.map((value) => new Option(value, value, false, value === property.default)));
    return [select, () => select.value];
  }
  const { type, minimum, maximum } = property.anyOf?.[0] ?? property;
  if (type === "boolean" && property.default == null) {
    const select = document.createElement("select");
    select.append(new Option("default", ""), new Option("true"), new Option("false"));
    return [select, () => (select.value ? select.value === "true" : undefined)];
  }
  const input = document.createElement("input");
  if (type === "boolean") {
    Object.assign(input, { type: "checkbox", checked: property.default });
    return [input, () => input.checked];
  }
  input.placeholder = JSON.stringify(property.default ?? "").replace(/^"|"$/g, "");
  if (type !== "number" && type !== "integer") {
    return [input, () => input.value.replaceAll("\\n", "\n") || undefined];
  }
  Object.assign(input, { type: "number", step: type === "integer" ? 1 : "any", min: minimum ?? "", max: maximum ?? "" });
  return [input, () => (input.value === "" ? undefined : input.valueAsNumber)];
}

/** Renders the form in `container`, and returns a function that reads its values. */
export function renderSettingsForm(container, schema) {
  const fields = Object.entries(schema.properties).filter(([name]) => name !== "trace");
  const readers = [];
  container.replaceChildren(
    ...fields.map(([name, property]) => {
      const [element, readValue] = createInput(property);
      const label = document.createElement("label");
      label.title = property.description ?? "";
      label.append(`${name} `, element);
      readers.push([name, readValue]);
      return label;
    }),
  );
  return () => Object.fromEntries(readers.map(([name, readValue]) => [name, readValue()]));
}
