// Checks TOML files against a JSON Schema, as an editor would: SCHEMA FILE... It prints each verdict.
import { readFileSync } from "node:fs";
import Ajv from "ajv";
import { parse } from "smol-toml";

const [schema, ...files] = process.argv.slice(2).map((path) => readFileSync(path, "utf8"));
const validate = new Ajv({ validateFormats: false, allowUnionTypes: true }).compile(JSON.parse(schema));
for (const file of files) console.log(validate(parse(file)) ? "valid" : JSON.stringify(validate.errors));
